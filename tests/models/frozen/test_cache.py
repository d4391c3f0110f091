import torch
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.models.frozen.cache import FeatureCache, key_of, open_cache


def features_of(numbers):
    return torch.tensor([[number, -number, 0.5] for number in numbers])


def looked_up(cache, numbers, computed):
    def fill(places):
        computed.extend(numbers[place] for place in places)
        return cache.add(features_of([numbers[place] for place in places]))

    return cache.read(cache.rows([key_of(str(number).encode()) for number in numbers], fill))


@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 20), min_size=1, unique=True)), max_size=5))
def test_two_processes_compute_each_sample_once_between_them(tmp_path_factory, lookups):
    folder, computed = tmp_path_factory.mktemp("features"), []
    caches = FeatureCache(folder, 3), FeatureCache(folder, 3)
    for second, numbers in lookups:
        assert looked_up(caches[second], numbers, computed).equal(features_of(numbers))
    assert sorted(computed) == sorted({number for _, numbers in lookups for number in numbers})


def test_a_write_that_a_crash_cut_short_spoils_nothing(tmp_path):
    looked_up(FeatureCache(tmp_path, 3), [1, 2], [])
    for name in ("values", "index"):
        with (tmp_path / name).open("ab") as file:
            file.write(b"torn!")
    computed = []
    assert looked_up(FeatureCache(tmp_path, 3), [2, 3], computed).equal(features_of([2, 3]))
    assert looked_up(FeatureCache(tmp_path, 3), [3, 1], computed).equal(features_of([3, 1]))
    assert computed == [3]


def test_a_removed_cache_is_filled_again(tmp_path):
    folder, computed = tmp_path / "features", []
    looked_up(open_cache(folder, 3), [1, 2], computed)
    folder.rename(tmp_path / "trash")
    assert looked_up(open_cache(folder, 3), [2], computed).equal(features_of([2]))
    assert computed == [1, 2, 2]


def test_values_past_half_precision_stay_finite(tmp_path):
    cache = FeatureCache(tmp_path, 1)
    assert cache.read(cache.add(torch.tensor([[1e9]]))).isfinite().all()
