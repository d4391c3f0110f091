import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.sharding import ShardingConfig
from jepaflow.tasks.remote.transport import SiteFolder, open_shelf, reads_bundles
from jepaflow.tasks.sharding.bundles import MAX_BUNDLE_BYTES, Bundle
from jepaflow.tasks.sharding.store import ShardError, Store
from jepaflow.tasks.sharding.tensors import weights_hash

TENSORS = {f"layer\n{index}": torch.arange(100.0 * index) for index in range(1, 6)}
ANY_SIZE = 1 << 30


@pytest.fixture
def site(tmp_path):
    return Store(str(tmp_path / "site"))


@pytest.fixture
def coordinator(tmp_path):
    return Store(str(tmp_path / "coordinator"))


@pytest.fixture
def folder(tmp_path):
    return SiteFolder(f"file://{tmp_path}/bucket", "north")


@pytest.mark.parametrize(("bundle", "objects"), [(True, 1), (False, 6)])
def test_tensors_arrive_in_either_form_with_a_damaged_shard_left_to_parity(site, folder, coordinator, bundle, objects):
    ref = site.put(TENSORS, ShardingConfig(parity=2))
    site.write_shard(ref, 1, b"torn")
    folder.send("0", site, ref, bundle=bundle)
    assert len(folder.paths()) == objects
    with pytest.raises(ShardError, match="over the limit of 100"):
        folder.fetch("0", ref, coordinator, 100)
    folder.fetch("0", ref, coordinator, ANY_SIZE)
    assert coordinator.verify(ref) == ("data-001.safetensors",)
    assert weights_hash(coordinator.get(ref).tensors) == weights_hash(TENSORS)


def test_large_tensors_are_sent_as_separate_shards(site, folder, coordinator):
    ref = site.put({"large": torch.zeros(MAX_BUNDLE_BYTES, dtype=torch.uint8)}, ShardingConfig(shards=1, parity=0))
    folder.send("0", site, ref, bundle=True)
    folder.fetch("0", ref, coordinator, ANY_SIZE)
    assert len(folder.paths()) == 2 and coordinator.verify(ref) == ()


def test_a_bundle_of_other_tensors_than_the_response_names_is_refused(site, folder, coordinator):
    folder.send("0", site, site.put(TENSORS, ShardingConfig()), bundle=True)
    with pytest.raises(ShardError, match="not the one that the ref names"):
        folder.fetch("0", "0" * 64, coordinator, ANY_SIZE)


def test_bundles_go_only_to_a_coordinator_that_reads_them(tmp_path):
    open_shelf(url := f"file://{tmp_path}", "new")
    assert reads_bundles(url, "new") and not reads_bundles(url, "old")


@given(data=st.data())
def test_a_damaged_bundle_gives_the_tensors_that_were_sent_or_an_error(tmp_path_factory, data):
    site, coordinator = (Store(str(tmp_path_factory.mktemp("store"))) for _ in range(2))
    content = site.bundle(ref := site.put(TENSORS, ShardingConfig()))
    start, end = sorted(data.draw(st.integers(0, len(content))) for _ in range(2))
    try:
        bundle = Bundle(content[:start] + data.draw(st.binary(max_size=8)) + content[end:], ref, "bundle")
        coordinator.add(bundle, bundle.manifest)
        found = coordinator.get(ref).tensors
    except ShardError:
        assert start < len(content) - site.manifest(ref).sizes[-1]  # the parity alone is never missed
    else:
        assert weights_hash(found) == weights_hash(TENSORS)
