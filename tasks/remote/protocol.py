"""All that the coordinator and a remote site can say to each other. There is no field for a path, or for code.

A message is a line of hexadecimal, its signature, and then JSON. Tensors travel beside it, named by their hash, so the
signature covers them too.
"""

import re
from typing import Annotated, Any, Literal, Self, TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from jepaflow.configs.federation import MAX_SITES, PublicKey
from jepaflow.configs.section import Value
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.supervised import LabelSpec
from jepaflow.tasks.data.at_site import PreparedSite
from jepaflow.tasks.data.prepared import HoldoutRule, Target
from jepaflow.tasks.evaluation.site_scores import Announcement, SiteScores
from jepaflow.tasks.faults.trace import Trace
from jepaflow.tasks.remote.keys import is_signed
from jepaflow.tasks.run.jobs import jobs_of_kind
from jepaflow.tasks.sharding.manifest import Sha256

MAX_MESSAGE_BYTES = 32 << 20
FROZEN_FILE = "file"  # the one tensor, of bytes, that a frozen model travels as
SELECTIONS = ("train", "holdout", "labelled")
TOKEN_PATTERN = "[0-9a-f]{16,32}"

Token = Annotated[str, Field(pattern=f"^{TOKEN_PATTERN}$")]
MetricName = Annotated[str, Field(pattern="^[A-Za-z0-9_]{1,64}$")]
Settings = dict[str, Any]
Reason = Literal["crash", "hang", "error", "refused"]


class Strict(Value):
    """A site does nothing on a request that it does not understand in full."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Prepare(Strict):
    job: Literal["prepare"] = "prepare"
    settings: Settings
    spec: InputSpec | None = None
    rule: HoldoutRule | None = None
    targets: tuple[Target, ...] | None = None
    unattended: bool = False


class Work(Strict):
    """`data` is the token that the site gave for what it prepared."""

    settings: Settings
    spec: InputSpec
    data: Token
    threads: PositiveInt
    weights: Sha256 | None
    # Each frozen model's hash, and the ref under which its file is shared. Left out if empty, for 0.1.0's sites.
    frozen: dict[Sha256, Sha256] = Field({}, max_length=4, exclude_if=lambda frozen: not frozen)


class Train(Work):
    job: Literal["train"] = "train"
    weights: Sha256
    run: Token
    site: int = Field(ge=0, lt=MAX_SITES)
    round: PositiveInt
    attempt: PositiveInt
    steps: PositiveInt
    state: Sha256 | None
    # What fine-tuning learns. Left out if empty, for 0.1.0's sites.
    labels: tuple[LabelSpec, ...] = Field((), exclude_if=lambda labels: not labels)


class Measure(Work):
    job: Literal[jobs_of_kind("measure")] = "evaluate"  # type: ignore[valid-type]
    samples: NonNegativeInt
    targets: tuple[str, ...] = ()
    readouts: Sha256 | None = None


class Compare(Strict):
    job: Literal["compare"] = "compare"
    ours: Measure
    theirs: Measure


class Deliver(Work):
    job: Literal["deliver"] = "deliver"
    samples: NonNegativeInt
    targets: tuple[str, ...]
    readouts: Sha256 | None
    announcement: Announcement


Job = Prepare | Train | Measure | Compare | Deliver


class Masking(Strict):
    """`roster` names all the sites. They get the same `nonce` for a job, and each masks with it only once."""

    roster: tuple[str, ...] = Field(max_length=MAX_SITES)
    nonce: Token | None


class Request(Strict):
    """`id` is random, and used once. The tensors that it names are in the bucket's `shelf`."""

    format: Literal[1] = 1
    id: Token
    to: PublicKey
    issued: float
    shelf: Token
    patience: PositiveFloat
    deadline: PositiveFloat | None
    work: Job = Field(discriminator="job")
    # Left out unless it is asked for, for 0.1.0's sites.
    secure: Masking | None = Field(None, exclude_if=lambda secure: secure is None)


class Failure(Value):
    reason: Reason
    evidence: str = Field(max_length=500)


class Trained(Value):
    """`state` is only the hash of what stays at the site."""

    update: Sha256 | None
    state: Sha256 | None
    metrics: dict[MetricName, float] = Field(max_length=64)
    seconds: float
    failure: Failure | None
    trace: Trace | None


class Response(Value):
    """It has at most one of the last five. With none, it is a heartbeat, whose `beat` rises each time."""

    format: Literal[1] = 1
    order: Token
    beat: int = 0
    failure: Failure | None = None
    prepared: PreparedSite | None = None
    trained: Trained | None = None
    sums: Sha256 | None = None
    delivered: SiteScores | None = None

    @model_validator(mode="after")
    def _is_safe_to_keep(self) -> Self:
        """The coordinator writes these into the run's folder, and reads them as its own."""
        paths = [getattr(self.prepared.site, part).path for part in SELECTIONS] if self.prepared else []
        if not all(re.fullmatch(TOKEN_PATTERN, path) for path in paths):
            raise ValueError("it names a path, where a token belongs")
        if self.trained and self.trained.trace and self.trained.trace.format != Trace().format:
            raise ValueError("its trace has another format")
        return self

    @property
    def final(self) -> bool:
        return any((self.failure, self.prepared, self.trained, self.sums, self.delivered))


Message = TypeVar("Message", Request, Response)


class BadSignature(Exception):
    pass


def signed(message: Request | Response, key: Ed25519PrivateKey) -> bytes:
    body = message.model_dump_json().encode()
    return key.sign(_signed_part(type(message), body)).hex().encode() + b"\n" + body


def verified(content: bytes, kind: type[Message], sender: str) -> Message:
    """Nothing is parsed before the signature holds. Raises BadSignature, or pydantic's ValidationError."""
    line, _, body = content.partition(b"\n")
    try:
        signature = bytes.fromhex(line.decode())
    except ValueError:
        raise BadSignature from None
    if not is_signed(_signed_part(kind, body), signature, sender):
        raise BadSignature
    return kind.model_validate_json(body)


def _signed_part(kind: type[BaseModel], body: bytes) -> bytes:
    """With its purpose in front, a signature is good for nothing else."""
    return (b"jepaflow order\n" if kind is Request else b"jepaflow answer\n") + body
