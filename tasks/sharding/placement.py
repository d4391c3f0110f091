"""Where a tensor's bytes lie among the data shards."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

from pydantic import Field, model_validator

from jepaflow.tasks.sharding.header import Header, build_header
from jepaflow.tasks.sharding.specs import BITS, Count, TensorSpec

MAX_PIECES = 500_000  # of all tensors together; a header at its limit lists fewer tensors
MAX_RUNS = 64  # a cut along a later axis scatters each piece over so many runs of bytes, and each costs a read


def cuttable_axes(spec: TensorSpec) -> list[int]:
    if spec.nbytes == 0 or BITS[spec.dtype] % 8:
        return []
    return [axis for axis in range(len(spec.shape)) if math.prod(spec.shape[:axis]) <= MAX_RUNS]


class Run(NamedTuple):
    """Bytes that are consecutive both in a tensor and in that tensor's piece in one shard."""

    shard: int
    in_tensor: int
    in_piece: int
    size: int


class PlacedTensor(TensorSpec):
    """Whole in one shard, or cut along `axis` into near-equal pieces, one for each of `shards`."""

    shards: tuple[Count, ...] = Field(min_length=1, fail_fast=True)
    axis: Count = 0

    @model_validator(mode="after")
    def _can_be_cut(self) -> Self:
        count = len(self.shards)
        if count > 1 and not (self.axis in cuttable_axes(self) and count <= self.shape[self.axis]):
            raise ValueError("the tensor cannot be cut so")
        if len(set(self.shards)) < count:
            raise ValueError("two pieces are in one shard")
        return self

    def pieces(self) -> dict[int, TensorSpec]:
        """By shard, in their order along the axis."""
        count = len(self.shards)
        if count == 1:
            return {self.shards[0]: self}
        before, length, after = self.shape[: self.axis], self.shape[self.axis], self.shape[self.axis + 1 :]
        return {
            shard: TensorSpec(dtype=self.dtype, shape=(*before, length // count + (index < length % count), *after))
            for index, shard in enumerate(self.shards)
        }

    def runs(self) -> Iterator[Run]:
        """In the tensor's row-major order."""
        rows = math.prod(self.shape[: self.axis]) if len(self.shards) > 1 else 1
        sizes = {shard: piece.nbytes // rows for shard, piece in self.pieces().items()}
        position = 0
        for row in range(rows):
            for shard, size in sizes.items():
                yield Run(shard, position, row * size, size)
                position += size


def shard_headers(tensors: Mapping[str, PlacedTensor], count: int) -> list[Header]:
    """The placement fixes every data shard's header, so a reader never has to parse or trust one."""
    pieces: list[dict[str, TensorSpec]] = [{} for _ in range(count)]
    for name, tensor in tensors.items():
        for shard, piece in tensor.pieces().items():
            pieces[shard][name] = piece
    return [build_header(specs, {}) for specs in pieces]
