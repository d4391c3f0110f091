import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.sharding import ShardingConfig
from jepaflow.tasks.sharding.manifest import MAX_MANIFEST_BYTES, parse_manifest
from jepaflow.tasks.sharding.store import ShardError


@pytest.fixture
def ref(store, weights):
    return store.put(weights, ShardingConfig(strategy="tensor_parallel"))


@pytest.fixture
def forge(store, ref):
    """Changes one value and seals the manifest anew, as a dishonest site could; returns the new ref."""

    def forged(keys, value):
        tree = node = json.loads(store.manifest(ref).content)
        del tree["ref"]
        for key in keys[:-1]:
            node = node[key]
        node[keys[-1]] = value
        body = json.dumps(tree, separators=(",", ":"), ensure_ascii=False).encode()
        folder = Path(store.url, hashlib.sha256(body).hexdigest())
        if not folder.exists():
            folder.mkdir()
            for path in store.shard_paths(ref):
                os.link(path, folder / Path(path).name)
            (folder / "manifest.json").write_bytes(b'{"ref":"%s",%s' % (folder.name.encode(), body[1:]))
        return folder.name

    return forged


def test_a_change_to_any_byte_is_noticed(store, ref):
    content = store.manifest(ref).content
    assert parse_manifest(content).ref == ref
    for position in range(len(content)):
        with pytest.raises(ValueError, match="its own hash"):
            parse_manifest(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])


@pytest.mark.parametrize(
    ("keys", "value", "reason"),
    [
        (["format"], 2, "a later jepaflow"),
        (["weights_hash"], "0" * 64, "not that of the tensors"),
        (["data", 0], "../../outside", "data.0"),
        (["files"], ["../outside"], "unknown keys"),
        (["tensors", "gain", "dtype"], "pickle", "unknown dtype"),
        (["tensors", "gain", "dtype"], "I32", "lost or damaged|not that of the tensors"),
        (["tensors", "gain", "shards"], [4], "not listed"),
        (["tensors", "gain", "shards"], [0, 1], "cannot be cut"),
        (["tensors", "a.weight", "shards"], [0, 0, 1, 2], "one shard"),
        (["tensors", "a.weight", "shape"], [2**40, 2**10], "lost or damaged"),
        (["tensors", "a.weight", "shape"], [0, 2**62, 2**62], "too large"),
    ],
)
def test_a_false_manifest_with_a_valid_hash_is_refused(store, forge, keys, value, reason):
    with pytest.raises(ShardError, match=reason):
        store.get(forge(keys, value))


@given(
    keys=st.sampled_from(
        [["tensors", name, field] for name in ("gain", "c.weight") for field in ("shape", "shards", "axis", "dtype")]
        + [["tensors"], ["parity"], ["data"], ["metadata"]]
    ),
    value=st.recursive(
        st.none() | st.integers(-1, 5) | st.integers() | st.text(max_size=3) | st.floats(),
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    ),
)
def test_any_forgery_gives_a_shard_error_or_the_true_tensors(store, forge, weights, bits, keys, value):
    with suppress(ShardError):
        assert bits(store.get(forge(keys, value)).tensors) == bits(weights)


def test_parity_that_does_not_belong_to_the_data_is_not_believed(store, ref, forge, flip):
    parity = Path(store.shard_paths(ref)[-1])
    flip(parity, 500)
    forged = forge(["parity", 0], hashlib.sha256(parity.read_bytes()).hexdigest())
    Path(store.shard_paths(forged)[0]).unlink()
    with pytest.raises(ShardError, match="does not rebuild data-000"):
        store.get(forged)


def test_a_manifest_past_the_limit_is_refused_unread(store, ref):
    os.truncate(Path(store.url, ref, "manifest.json"), MAX_MANIFEST_BYTES + 1)
    with pytest.raises(ShardError, match="over the limit of 32 MiB"):
        store.manifest(ref)
