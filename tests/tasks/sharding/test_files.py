import json
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize
from safetensors.torch import load_file, save, save_file

from jepaflow.configs.sharding import ShardingConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.sharding.files import join, repair, split, verify
from jepaflow.tasks.sharding.header import MAX_HEADER_BYTES
from jepaflow.tasks.sharding.manifest import ShardError
from jepaflow.tasks.sharding.tensors import weights_hash

LAYOUT = ShardingConfig()


@pytest.fixture
def source(tmp_path, weights):
    odd = {"größe": torch.ones(3, dtype=torch.bfloat16), "metadata": torch.tensor(3), "none": torch.empty(0, 2)}
    save_file(weights | odd, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path / "model.safetensors"


def file_of(listing, data=b""):
    text = listing if isinstance(listing, bytes) else json.dumps(listing).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, end, shape, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("strategy", ["layer_wise", "tensor_parallel"])
def test_join_gives_back_the_very_file_though_shards_are_lost(tmp_path, source, flip, strategy):
    folder = tmp_path / "new" / "shards"
    manifest = split(source, folder, ShardingConfig(strategy=strategy, shards=3, parity=2))
    assert manifest.weights_hash == weights_hash(load_file(source))
    whole = contents(folder)
    flip(folder / "data-000.safetensors")
    (folder / "parity-001.bin").unlink()
    damaged = ("data-000.safetensors", "parity-001.bin")

    assert join(folder, tmp_path / "joined")[1] == verify(folder)[1] == damaged
    assert (tmp_path / "joined").read_bytes() == source.read_bytes()
    assert repair(folder)[1] == damaged and contents(folder) == whole


def test_files_and_the_store_share_one_format(tmp_path, source, store, weights, bits):
    join(tmp_path / "store" / store.put(weights, LAYOUT), tmp_path / "joined")
    assert bits(load_file(tmp_path / "joined")) == bits(weights)
    ref = split(source, tmp_path / "shards", LAYOUT).ref
    (tmp_path / "shards").rename(tmp_path / "store" / ref)
    assert bits(store.get(ref).tensors) == bits(load_file(source))


def test_dtypes_of_less_than_a_byte_pass_through(tmp_path):
    content = file_of({"four": entry(0, 3, [2, 3], "F4"), "six": entry(3, 6, [4], "F6_E2M3")}, b"abcdef")
    (tmp_path / "in").write_bytes(content)
    split(tmp_path / "in", tmp_path / "shards", ShardingConfig(strategy="tensor_parallel"))
    join(tmp_path / "shards", tmp_path / "out")
    assert dict(deserialize((tmp_path / "out").read_bytes())) == dict(deserialize(content))


def test_damage_beyond_parity_changes_no_file(tmp_path, source, flip):
    folder = tmp_path / "shards"
    split(source, folder, LAYOUT)
    flip(folder / "data-001.safetensors")
    (folder / "data-002.safetensors").unlink()
    os.mkfifo(folder / "data-002.safetensors")
    before = source.read_bytes(), sorted(folder.iterdir())
    for work in (verify, repair, lambda folder: join(folder, source)):
        with pytest.raises(ShardError) as caught:
            work(folder)
        assert caught.value.damaged == ("data-001.safetensors", "data-002.safetensors")
    assert (source.read_bytes(), sorted(folder.iterdir())) == before


def test_repair_replaces_a_link_and_does_not_write_through_it(tmp_path, source):
    split(source, tmp_path / "shards", LAYOUT)
    (tmp_path / "outside").write_text("mine")
    (tmp_path / "shards/data-000.safetensors").unlink()
    (tmp_path / "shards/data-000.safetensors").symlink_to(tmp_path / "outside")
    repair(tmp_path / "shards")
    assert (tmp_path / "outside").read_text() == "mine" and verify(tmp_path / "shards")[1] == ()


def test_wrong_paths_are_bad_input_and_overwrite_nothing(tmp_path, source):
    folder = tmp_path / "shards"
    split(source, folder, LAYOUT)
    before = contents(folder)
    for work, arguments, reason in [
        (split, (tmp_path / "absent", tmp_path / "x", LAYOUT), "no such file"),
        (split, (source, folder, LAYOUT), "already holds"),
        (split, (source, source / "x", LAYOUT), "in the way"),
        (split, (folder / "data-000.safetensors", folder, LAYOUT), "belongs to the shards"),
        (verify, (tmp_path,), "not a folder of shards"),
        (join, (folder, tmp_path), "is a folder"),
        (join, (folder, folder / "data-000.safetensors"), "belongs to the shards"),
    ]:
        with pytest.raises(InputError, match=reason):
            work(*arguments)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "length of a header"),
        (b"version https://git-lfs.github.com/spec/v1", "length of a header"),
        (file_of(b"[" * 10_000), "JSON"),
        (file_of([]), "object"),
        (file_of({"a": entry(0, 4, [4])}, b"abc"), "its header describes"),
        (file_of({"a": entry(0, 2, [2]), "b": entry(1, 3, [2])}, b"abc"), "offsets of 'b'"),
        (file_of({"a": entry(0, 1, [-1, -1])}, b"a"), "a.shape"),
        (file_of({"a": entry(0, 1, [1], "F7")}, b"a"), "unknown dtype"),
        (file_of({"__metadata__": {"epoch": 3}}), "__metadata__"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_safetensors_is_refused_before_anything_is_written(tmp_path, content, reason):
    (tmp_path / "in").write_bytes(content)
    with pytest.raises(InputError, match=reason):
        split(tmp_path / "in", tmp_path / "shards", LAYOUT)
    assert not (tmp_path / "shards").exists()


def test_a_header_past_the_limit_is_refused_unread(tmp_path):
    (tmp_path / "in").write_bytes((MAX_HEADER_BYTES + 1).to_bytes(8, "little"))
    os.truncate(tmp_path / "in", 2 * MAX_HEADER_BYTES)
    with pytest.raises(InputError, match="over the limit of 16 MiB"):
        split(tmp_path / "in", tmp_path / "shards", LAYOUT)


@given(position=st.integers(0, 140), byte=st.sampled_from(b'0129 ",:[]{}ab\0\xff'))
def test_a_file_with_one_byte_changed_is_accepted_or_refused_as_by_safetensors(tmp_path_factory, position, byte):
    folder = tmp_path_factory.mktemp("changed")
    content = bytearray(save({"a": torch.ones(2, 2), "b": torch.ones(9, dtype=torch.int8)}))
    content[position] = byte
    (folder / "in").write_bytes(content)
    try:
        expected = dict(deserialize(bytes(content)))
    except SafetensorError:
        with pytest.raises(InputError):
            split(folder / "in", folder / "shards", LAYOUT)
    else:
        split(folder / "in", folder / "shards", LAYOUT)
        join(folder / "shards", folder / "out")
        assert dict(deserialize((folder / "out").read_bytes())) == expected
