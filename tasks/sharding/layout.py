"""Where tensors' bytes lie among the data shards. Parity shards are as large as the largest, so balance matters."""

import math
from collections import defaultdict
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
    """The layout fixes every data shard's header, so a reader never has to parse or trust one."""
    pieces: list[dict[str, TensorSpec]] = [{} for _ in range(count)]
    for name, tensor in tensors.items():
        for shard, piece in tensor.pieces().items():
            pieces[shard][name] = piece
    return [build_header(specs, {}) for specs in pieces]


GRAIN = 8  # anything under an eighth of a shard is too small to upset the balance
WORTH_CUTTING_BYTES = 1 << 16  # each further piece costs about 100 bytes of header


def _placed(spec: TensorSpec, shards: list[int], axis: int = 0) -> PlacedTensor:
    return PlacedTensor(dtype=spec.dtype, shape=spec.shape, shards=tuple(shards), axis=axis)


def layer_wise(specs: Mapping[str, TensorSpec], count: int) -> dict[str, PlacedTensor]:
    """A layer is the tensors whose names agree up to the last dot. The largest goes first, to the lightest shard."""
    layer_of = {name: name.rpartition(".")[0] or name for name in specs}
    sizes: dict[str, int] = defaultdict(int)
    for name, spec in specs.items():
        sizes[layer_of[name]] += spec.nbytes
    loads, shard_of = [0] * count, {}
    for layer in sorted(sizes, key=lambda layer: -sizes[layer]):
        shard_of[layer] = loads.index(min(loads))
        loads[shard_of[layer]] += sizes[layer]
    return {name: _placed(spec, [shard_of[layer_of[name]]]) for name, spec in specs.items()}


def _axis_to_cut(spec: TensorSpec, count: int) -> int | None:
    """The first that gives near-equal pieces, or else the longest."""
    axes = cuttable_axes(spec)
    even = [axis for axis in axes if spec.shape[axis] % count == 0 or spec.shape[axis] >= GRAIN * count]
    return even[0] if even else max(axes, key=lambda axis: spec.shape[axis], default=None)


def tensor_parallel(specs: Mapping[str, TensorSpec], count: int) -> dict[str, PlacedTensor]:
    """Large tensors are cut along an axis, a piece to each shard. Small ones go whole to the lightest shard."""
    large = min(WORTH_CUTTING_BYTES, sum(spec.nbytes for spec in specs.values()) / count / GRAIN)
    max_cut = (MAX_PIECES - len(specs)) // count
    loads, placed = [0] * count, {}
    for rank, (name, spec) in enumerate(sorted(specs.items(), key=lambda item: -item[1].nbytes)):
        lightest = sorted(range(count), key=loads.__getitem__)
        axis = _axis_to_cut(spec, count) if spec.nbytes >= large and rank < max_cut else None
        placed[name] = (
            _placed(spec, lightest[:1]) if axis is None else _placed(spec, lightest[: spec.shape[axis]], axis)
        )
        for shard, piece in placed[name].pieces().items():
            loads[shard] += piece.nbytes
    return {name: placed[name] for name in specs}


STRATEGIES = {"layer_wise": layer_wise, "tensor_parallel": tensor_parallel}
