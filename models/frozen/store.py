"""Frozen models: each is one safetensors file in the workspace, named by its SHA-256.

The file also describes its network, so a hash pins all that a site would run.
"""

import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load, save
from torch import Tensor

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError, IntegrityError, refuse_later
from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.inputs import InputSpec

METADATA_KEY = "jepaflow"


class FrozenDescription(Value):
    """A published backbone, which takes images of any size, or a teacher: an objective's weights, for `spec`.

    `features` is the width of its own embedding, and `hidden_widths` are those of a backbone's hidden states.
    """

    format: int = 1
    config: Config
    spec: InputSpec | None = None
    features: int
    hidden_widths: tuple[int, ...] = ()


def frozen_path(digest: str) -> Path:
    return Workspace.current().frozen / f"{digest}.safetensors"


def store_frozen(description: FrozenDescription, weights: Mapping[str, Tensor]) -> str:
    """Returns the hash. Defaults are left out, so that a later release's new keys do not change it."""
    described = description.model_dump_json(exclude_defaults=True)
    tensors = {name: tensor.detach().contiguous().clone() for name, tensor in weights.items()}
    return add_frozen(save(tensors, {METADATA_KEY: '{"format":1,' + described[1:]}))


def add_frozen(content: bytes, expected: str | None = None) -> str:
    digest = hashlib.sha256(content).hexdigest()
    if expected not in (None, digest):
        raise IntegrityError(f"The frozen model {expected!s:.12} does not match its hash: it was altered.")
    if not (path := frozen_path(digest)).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    return digest


def frozen_bytes(digest: str) -> bytes:
    content = _existing(digest).read_bytes()
    if hashlib.sha256(content).hexdigest() != digest:
        raise IntegrityError(f"{frozen_path(digest)}: does not match its hash. Delete it, and start a new run.")
    return content


def frozen_weights(digest: str) -> dict[str, Tensor]:
    return load(frozen_bytes(digest))


def frozen_description(digest: str) -> FrozenDescription:
    return _header(_existing(digest))[0]


def frozen_shapes(digest: str) -> dict[str, list[int]]:
    return _header(_existing(digest))[1]


def frozen_needed(digest: str | None) -> list[str]:
    """This hash, and that of the backbone on which it stands, if it is a teacher that has one."""
    return [digest, *frozen_needed(frozen_description(digest).config.model.frozen)] if digest else []


@functools.lru_cache(maxsize=8)
def _header(path: Path) -> tuple[FrozenDescription, dict[str, list[int]]]:
    with safe_open(path, "pt") as file:
        described = file.metadata()[METADATA_KEY]
        refuse_later(described, FrozenDescription.model_fields["format"].default, path)
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    return FrozenDescription.model_validate_json(described), shapes


def _existing(digest: str) -> Path:
    if not (path := frozen_path(digest)).is_file():
        raise InputError(f"{path}: this frozen model is not in the workspace. Copy it there, or start a new run.")
    return path
