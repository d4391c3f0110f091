import pytest
import torch
from safetensors.torch import load_file

from jepaflow.configs.sharding import ShardingConfig
from jepaflow.tasks.sharding.layout import layer_wise, tensor_parallel
from jepaflow.tasks.sharding.specs import TensorSpec


def test_layer_wise_keeps_layers_whole_and_balances_their_bytes():
    sizes = {"a.weight": 50, "a.bias": 10, "b.weight": 40, "c.weight": 30, "d.weight": 5, "d.bias": 5}
    placed = layer_wise({name: TensorSpec(dtype="U8", shape=(size,)) for name, size in sizes.items()}, 2)
    assert [name for name in sizes if placed[name].shards == (0,)] == ["a.weight", "a.bias", "d.weight", "d.bias"]


@pytest.mark.parametrize(("shape", "axis"), [((64, 6), 0), ((2, 1000), 1), ((5, 3, 64), 2), ((1001,), 0)])
def test_tensor_parallel_shards_hold_even_slices_smaller_than_the_tensor(store, shape, axis):
    tensor = torch.arange(torch.Size(shape).numel()).reshape(shape)
    ref = store.put({"w": tensor}, ShardingConfig(strategy="tensor_parallel"))
    pieces = [load_file(path)["w"] for path in store.shard_paths(ref)[:4]]
    assert torch.cat(pieces, axis).equal(tensor)
    assert max(store.manifest(ref).sizes) < 0.3 * tensor.nbytes


def test_tensor_parallel_leaves_small_and_packed_tensors_whole():
    specs = {"bias": TensorSpec(dtype="F32", shape=(8,)), "packed": TensorSpec(dtype="F4", shape=(4000, 3))}
    assert [len(placed.shards) for placed in tensor_parallel(specs, 4).values()] == [1, 1]
