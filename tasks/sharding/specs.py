"""Tensors as a dtype, a shape and raw bytes, without torch; and the hash that names a set of them."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

Bytes = bytes | memoryview
Read = Callable[[str, int, int], Bytes]  # (a tensor's name, offset, size) → so many of its row-major bytes

CHUNK_BYTES = 1 << 18  # stays in the CPU's cache between being read, hashed and written
MAX_RANK = 64  # NumPy's limit

# safetensors' names, and three for what torch has and safetensors lacks.
FOREIGN_DTYPES = ("C32", "C128", "F4_X2")
BITS = {
    "F4": 4,
    **dict.fromkeys(["F6_E2M3", "F6_E3M2"], 6),
    **dict.fromkeys(["BOOL", "U8", "I8", "F4_X2"], 8),
    **dict.fromkeys(["F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0"], 8),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 16),
    **dict.fromkeys(["U32", "I32", "F32", "C32"], 32),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], 64),
    "C128": 128,
}

Count = Annotated[StrictInt, Field(ge=0, lt=2**63)]


class TensorSpec(BaseModel):
    model_config = ConfigDict(frozen=True)

    dtype: str
    shape: tuple[Count, ...] = Field(max_length=MAX_RANK, fail_fast=True)

    @model_validator(mode="after")
    def _can_exist(self) -> Self:
        if self.dtype not in BITS:
            raise ValueError(f"unknown dtype {self.dtype[:20]!r}")
        if math.prod(side or 1 for side in self.shape) * BITS[self.dtype] >= 2**63:
            raise ValueError("the shape is too large")
        if math.prod(self.shape) * BITS[self.dtype] % 8:
            raise ValueError("the entries do not fill whole bytes")
        return self

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * BITS[self.dtype] // 8


def chunks(offset: int, size: int, limit: int = CHUNK_BYTES) -> Iterator[tuple[int, int]]:
    """A range of bytes as (offset, size) steps of at most `limit`."""
    for start in range(offset, offset + size, limit):
        yield start, min(limit, offset + size - start)


class WeightsDigest:
    """SHA-256 of a JSON list of [name, dtype, shape], then of the tensors' bytes; both in the order of `names`."""

    def __init__(self, specs: Mapping[str, TensorSpec]) -> None:
        self.names = sorted(specs)
        listing = [[name, specs[name].dtype, specs[name].shape] for name in self.names]
        digest = hashlib.sha256(json.dumps(listing, separators=(",", ":")).encode())
        self.update, self.hexdigest = digest.update, digest.hexdigest


def hash_weights(specs: Mapping[str, TensorSpec], read: Read) -> str:
    digest = WeightsDigest(specs)
    for name in digest.names:
        for offset, size in chunks(0, specs[name].nbytes):
            digest.update(read(name, offset, size))
    return digest.hexdigest()
