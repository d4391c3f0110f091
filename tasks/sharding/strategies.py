"""Dealing tensors out to data shards. Parity shards are as large as the largest of them, so balance saves bytes."""

from collections import defaultdict
from collections.abc import Mapping

from jepaflow.tasks.sharding.placement import MAX_PIECES, PlacedTensor, cuttable_axes
from jepaflow.tasks.sharding.specs import TensorSpec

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
    most_cut = (MAX_PIECES - len(specs)) // count
    loads, placed = [0] * count, {}
    for rank, (name, spec) in enumerate(sorted(specs.items(), key=lambda item: -item[1].nbytes)):
        lightest = sorted(range(count), key=loads.__getitem__)
        axis = _axis_to_cut(spec, count) if spec.nbytes >= large and rank < most_cut else None
        placed[name] = (
            _placed(spec, lightest[:1]) if axis is None else _placed(spec, lightest[: spec.shape[axis]], axis)
        )
        for shard, piece in placed[name].pieces().items():
            loads[shard] += piece.nbytes
    return {name: placed[name] for name in specs}


STRATEGIES = {"layer_wise": layer_wise, "tensor_parallel": tensor_parallel}
