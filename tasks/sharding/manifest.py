"""What a set of shards holds, and the hashes that prove it. The manifest's own hash, the ref, names the whole."""

import hashlib
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from jepaflow.configs.sharding import MAX_PARITY, MAX_SHARDS
from jepaflow.configs.support.errors import LATER, IntegrityError, is_later
from jepaflow.tasks.sharding.header import METADATA_KEY, Header
from jepaflow.tasks.sharding.layout import MAX_PIECES, PlacedTensor, shard_headers

MANIFEST_NAME = "manifest.json"
MAX_MANIFEST_BYTES = 32 << 20  # twice the limit on a safetensors header
SHA256_PATTERN = "[0-9a-f]{64}"

Sha256 = Annotated[str, Field(pattern=f"^{SHA256_PATTERN}$")]


class ShardError(IntegrityError):
    """Stored tensors cannot be had. `damaged` names the files at fault."""

    def __init__(self, message: str, damaged: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.damaged = damaged


def shard_names(data: int, parity: int) -> list[str]:
    """File names follow from positions. A manifest holds none, so it cannot point anywhere."""
    return [f"data-{index:03}.safetensors" for index in range(data)] + [f"parity-{i:03}.bin" for i in range(parity)]


def first_problem(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    problem = error.errors()[0]
    where, what = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
    return f"{where[:80]!r}: {what}" if where else what


class Manifest(BaseModel):
    """`data` and `parity` are the shards' SHA-256 sums.

    Validation stops at the first problem, since a list of millions would take gigabytes. Unknown keys are caught by
    `parse_manifest`.
    """

    model_config = ConfigDict(frozen=True)

    format: Literal[1]
    weights_hash: Sha256
    strategy: str
    data: tuple[Sha256, ...] = Field(min_length=1, max_length=MAX_SHARDS, fail_fast=True)
    parity: tuple[Sha256, ...] = Field(max_length=MAX_PARITY, fail_fast=True)
    metadata: dict[str, str] = Field(fail_fast=True)
    tensors: dict[str, PlacedTensor] = Field(fail_fast=True)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if METADATA_KEY in self.tensors:
            raise ValueError(f"safetensors reserves the name {METADATA_KEY}")
        if any(max(tensor.shards) >= len(self.data) for tensor in self.tensors.values()):
            raise ValueError("a tensor lies in a shard that is not listed")
        if sum(len(tensor.shards) for tensor in self.tensors.values()) > MAX_PIECES:
            raise ValueError(f"the tensors are cut into more than {MAX_PIECES:,} pieces")
        return self

    @cached_property
    def _body(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode()

    @cached_property
    def ref(self) -> str:
        return hashlib.sha256(self._body).hexdigest()

    @property
    def content(self) -> bytes:
        """The file: the JSON with its own hash put in front, so that a folder of shards can be checked on its own."""
        return _with_hash(self.ref) + self._body[1:]

    @cached_property
    def headers(self) -> list[Header]:
        return shard_headers(self.tensors, len(self.data))

    @cached_property
    def names(self) -> list[str]:
        """Of the data shards, then of the parity shards; `sums` and `sizes` are in the same order."""
        return shard_names(len(self.data), len(self.parity))

    @property
    def sums(self) -> tuple[str, ...]:
        return self.data + self.parity

    @cached_property
    def sizes(self) -> list[int]:
        sizes = [header.size for header in self.headers]
        return sizes + [max(sizes)] * len(self.parity)

    @property
    def data_bytes(self) -> int:
        """Of the tensors alone."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def stored_bytes(self) -> int:
        """Of every file: data shards, parity shards and the manifest."""
        return sum(self.sizes) + len(self.content)


def _with_hash(ref: str) -> bytes:
    return b'{"ref":"%s",' % ref.encode()


def parse_manifest(content: bytes) -> Manifest:
    """Raises ValueError unless these are the very bytes that were written."""
    body = b"{" + content[len(_with_hash("0" * 64)) :]
    if not content.startswith(_with_hash(hashlib.sha256(body).hexdigest())):
        raise ValueError("it does not match its own hash")
    if is_later(body, 1):
        raise ValueError(f"it {LATER}")
    manifest = Manifest.model_validate(from_json(body))  # model_validate_json would copy the input into each error
    if manifest.content != content:
        raise ValueError("it has unknown keys, or is not in canonical form")
    return manifest
