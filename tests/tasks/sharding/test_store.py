import errno
import itertools
import os
import resource
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from jepaflow.configs.sharding import ShardingConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.sharding import objects
from jepaflow.tasks.sharding.folders import DiskFolder
from jepaflow.tasks.sharding.store import ShardError, Store
from jepaflow.tasks.sharding.tensors import TORCH_DTYPES, weights_hash

LAYOUT = ShardingConfig()
STRATEGIES = ["layer_wise", "tensor_parallel"]


def random_bits(shape, dtype):
    count = torch.Size(shape).numel() * dtype.itemsize
    if count == 0:
        return torch.empty(shape, dtype=dtype)
    raw = torch.randint(2 if dtype == torch.bool else 256, (count,), generator=torch.Generator().manual_seed(count))
    return raw.to(torch.uint8).view(dtype).reshape(shape)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_dtype_comes_back_bit_for_bit(store, bits, strategy):
    tensors = {
        f"{name}.{shape}": random_bits(shape, dtype)
        for name, dtype in TORCH_DTYPES.items()
        for shape in [(), (0, 3), (9, 5)]
    }
    ref = store.put(tensors, ShardingConfig(strategy=strategy))
    assert bits(store.get(ref).tensors) == bits(tensors)
    in_shards = {name for path in store.shard_paths(ref)[:4] for name in load_file(path)}
    assert in_shards == tensors.keys()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_tied_and_strided_tensors_come_back_with_memory_of_their_own(store, bits, strategy):
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    tensors = {
        "tied.a": base,
        "tied.b": base,
        "channels_last": base.to(memory_format=torch.channels_last),
        "expanded": torch.ones(1).expand(4, 4),
        "lone strided entry": base.flatten()[7::200],
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "../名前/\n": torch.nn.Parameter(base[1].mT),
    }
    ref = store.put(tensors, ShardingConfig(strategy=strategy), {"round": "3"})
    stored = store.get(ref)
    assert (bits(stored.tensors), stored.metadata, stored.rebuilt) == (bits(tensors), {"round": "3"}, ())
    stored.tensors["tied.a"].zero_()
    assert stored.tensors["tied.b"].equal(base) and store.get(ref).tensors["tied.a"].equal(base)


@given(
    forms=st.dictionaries(
        st.text("ab.", max_size=3),
        st.tuples(st.lists(st.integers(0, 9), max_size=4), st.sampled_from([torch.int8, torch.half, torch.double])),
        max_size=5,
    ),
    layout=st.builds(
        ShardingConfig, strategy=st.sampled_from(STRATEGIES), shards=st.integers(1, 9), parity=st.integers(0, 3)
    ),
    random=st.randoms(),
)
def test_any_tensors_survive_any_layout_and_the_loss_of_its_parity(tmp_path_factory, bits, forms, layout, random):
    store = Store(str(tmp_path_factory.mktemp("store")))
    tensors = {name: random_bits(*form) for name, form in forms.items()}
    ref = store.put(tensors, layout)
    for path in random.sample(store.shard_paths(ref), layout.parity):
        Path(path).unlink()
    assert bits(store.get(ref).tensors) == bits(tensors)
    assert store.manifest(ref).weights_hash == weights_hash(tensors)


def test_every_pair_of_shards_is_rebuilt_from_two_parity_shards_and_reported(store, weights, bits, flip):
    layout = ShardingConfig(shards=4, parity=2)
    for pair in itertools.combinations(range(6), 2):
        ref = store.put(weights, layout)
        lost, damaged = (Path(store.shard_paths(ref)[index]) for index in pair)
        lost.unlink()
        flip(damaged)
        stored = store.get(ref)
        assert bits(stored.tensors) == bits(weights)
        assert stored.rebuilt == tuple(path.name for path in (lost, damaged) if path.name.startswith("data"))
        assert store.verify(ref) == (lost.name, damaged.name)


@pytest.mark.parametrize("shards", [3, 200])
def test_shards_of_several_stripes_and_unequal_sizes_are_rebuilt(store, shards):
    tensors = {"big": random_bits((300_001,), torch.int16), "small": random_bits((170_003,), torch.int8)}
    ref = store.put(tensors, ShardingConfig(shards=shards, parity=2))
    for path in store.shard_paths(ref)[:2]:
        os.truncate(path, 100)
    assert weights_hash(store.get(ref).tensors) == weights_hash(tensors)


def test_damage_beyond_parity_names_the_shards_and_putting_again_heals_it(store, weights, flip):
    ref = store.put(weights, LAYOUT)
    paths = store.shard_paths(ref)
    flip(paths[0], 10)
    with Path(paths[4]).open("ab") as file:
        file.write(b"\0")
    for read in (store.get, store.verify):
        with pytest.raises(ShardError, match=r"data-000\.safetensors, parity-000\.bin"):
            read(ref)
    flip(Path(paths[0]).with_name("manifest.json"))
    assert store.put(weights, LAYOUT) == ref
    assert store.verify(ref) == ()


def test_shards_with_equal_bytes_are_separate_objects(store, flip):
    ref = store.put({"only": torch.ones(3)}, LAYOUT)
    other = store.put({"only": torch.ones(3)}, LAYOUT, {"site": "1"})
    assert len(set(store.manifest(ref).data[1:])) == 1
    flip(store.shard_paths(ref)[2])
    assert (store.verify(ref), store.verify(other)) == (("data-002.safetensors",), ())
    store.remove(ref)
    store.remove(ref)
    assert (store.exists(ref), store.refs(), store.verify(other)) == (False, [other], ())


def test_the_ref_does_not_depend_on_the_order_of_names(store, weights):
    backwards = dict(reversed(weights.items()))
    assert store.put(weights, LAYOUT, {"a": "1", "b": "2"}) == store.put(backwards, LAYOUT, {"b": "2", "a": "1"})


def test_the_stored_format_is_pinned(store):
    """The ref covers every shard's bytes, parity included: a library that coded otherwise would orphan old stores."""
    tensors = {"layer.weight": torch.arange(96.0).reshape(8, 12), "steps": torch.tensor(7)}
    ref = store.put(tensors, ShardingConfig(strategy="tensor_parallel", shards=3, parity=2), {"round": "1"})
    assert ref == "0678dcd1f2a9cbed3f58a83899a2cc0d9b23c59dc5de83fd90dd59023c462a15"


def test_the_manifest_describes_tensors_and_counts_bytes_without_the_shards(store, weights):
    ref = store.put(weights, LAYOUT)
    on_disk = sum(path.stat().st_size for path in Path(store.url, ref).iterdir())
    for path in store.shard_paths(ref):
        Path(path).unlink()
    manifest = store.manifest(ref)
    assert (manifest.tensors["a.weight"].dtype, manifest.tensors["a.weight"].shape) == ("F32", (40, 30))
    assert (manifest.data_bytes, manifest.stored_bytes) == (sum(t.nbytes for t in weights.values()), on_disk)


def test_a_set_of_shards_under_another_ref_is_refused(store, weights):
    Path(store.url, store.put(weights, LAYOUT)).rename(Path(store.url, "0" * 64))
    with pytest.raises(ShardError, match="not the one that the ref names"):
        store.get("0" * 64)


@pytest.mark.parametrize("ref", ["", "..", "../neighbour", "A" * 64, "a" * 63, "a" * 64 + "\n", None])
def test_what_is_not_a_ref_touches_nothing(store, tmp_path, weights, ref):
    store.put(weights, LAYOUT)
    (tmp_path / "neighbour").mkdir()
    for method in (store.get, store.manifest, store.verify, store.remove, store.shard_paths):
        with pytest.raises(ShardError, match="is not a ref"):
            method(ref)
    assert not store.exists(ref) and (tmp_path / "neighbour").exists() and len(store.refs()) == 1


def test_the_reserved_name_is_refused(store):
    with pytest.raises(InputError, match="__metadata__"):
        store.put({"__metadata__": torch.ones(1)}, LAYOUT)


def test_a_write_that_the_disk_refuses_leaves_nothing(store, weights):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            store.put(weights, LAYOUT)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG and store.refs() == []
    assert not any(path.is_file() for path in Path(store.url).rglob("*"))


def test_a_sweep_spares_a_live_writer_and_strangers_files(store):
    folder = DiskFolder(Path(store.url, "0" * 64))
    with folder.claimed(), folder.writing(["data-000.safetensors"]):
        Path(store.url, "notes").mkdir()
        store.sweep()
    assert folder.size("data-000.safetensors") == 0
    store.sweep()
    assert [path.name for path in Path(store.url).iterdir()] == ["notes"]


def test_writers_of_one_ref_readers_and_sweepers_do_not_disturb_each_other(store, weights):
    def work(number):
        store.sweep()
        return store.get(store.put(weights, LAYOUT, {"round": str(number // 4)})).rebuilt

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(24))) == {()}
    assert len(store.refs()) == 6


KILLED_AT_EVERY_STEP = """
import itertools, os, signal, sys, torch
from jepaflow.configs.sharding import ShardingConfig
from jepaflow.tasks.sharding.store import Store

for fatal in itertools.count():
    if os.fork() == 0:
        steps = itertools.count()
        def hook(event, _):
            if event in ("open", "os.mkdir", "os.rename") and next(steps) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        Store(sys.argv[1]).put({"step": torch.tensor(fatal)}, ShardingConfig())
        os._exit(0)
    if os.waitstatus_to_exitcode(os.wait()[1]) != -signal.SIGKILL:
        break
"""


@pytest.mark.slow
def test_a_kill_at_any_step_of_a_put_leaves_a_whole_ref_or_none(store):
    subprocess.run([sys.executable, "-c", KILLED_AT_EVERY_STEP, store.url], check=True)
    refs = store.refs()
    assert refs and len(list(Path(store.url).iterdir())) > len(refs) + 10
    assert all(store.verify(ref) == () for ref in refs)
    store.sweep()
    assert sorted(path.name for path in Path(store.url).iterdir()) == refs


def test_an_object_store_holds_the_same_refs_and_rebuilds_too(store, weights, bits, monkeypatch):
    remote, filesystem = Store(f"memory://{uuid.uuid4().hex}"), fsspec.filesystem("memory")
    ref, unfinished = remote.put(weights, LAYOUT), remote.put(weights, LAYOUT, {"site": "1"})
    assert ref == store.put(weights, LAYOUT)
    filesystem.rm(remote.shard_paths(ref)[0])
    stored = remote.get(ref)
    assert (bits(stored.tensors), stored.rebuilt) == (bits(weights), ("data-000.safetensors",))

    leftover = remote.shard_paths(unfinished)[0]
    filesystem.rm(f"{remote.url}/{unfinished}/manifest.json")
    remote.sweep()
    assert remote.refs() == [ref] and filesystem.exists(leftover)
    monkeypatch.setattr(objects, "ABANDONED_SECONDS", -1)
    remote.sweep()
    assert remote.refs() == [ref] and not filesystem.exists(leftover)
    remote.remove(ref)
    assert filesystem.find(remote.url) == []
