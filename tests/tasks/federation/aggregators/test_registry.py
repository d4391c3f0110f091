"""What every aggregator must do, and then each one's arithmetic on numbers that can be checked by hand."""

import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.federation import FederationConfig
from jepaflow.tasks.federation.aggregators.registry import AGGREGATORS, aggregate
from jepaflow.tasks.sharding.tensors import weights_hash

ROBUST = [
    FederationConfig(aggregator=name, mixing=mixing, tolerate=2)
    for name in ("median", "trimmed_mean", "multi_krum")
    for mixing in (False, True)
]
BUFFERS = ("variance", "count")


def each(configs):
    return pytest.mark.parametrize("config", configs, ids=lambda config: config.aggregator + "-mixed" * config.mixing)


every_rule, every_robust_rule = each([FederationConfig(), *ROBUST]), each(ROBUST)


def sites(count=7, size=6):
    generator = torch.Generator().manual_seed(0)
    return [
        (
            {
                "weight": torch.randn(size, 2, generator=generator),
                "half": torch.randn(3, generator=generator).bfloat16(),
                "empty": torch.empty(0, 2),
                "variance": torch.rand(4, generator=generator) * torch.tensor([0, 1e-30, 1, 1e6]),
                "count": torch.tensor(2**40 + site),
            },
            10 + site,
        )
        for site in range(count)
    ]


def of_rows(rows, counts=None, **settings):
    updates = [{"w": torch.tensor(row, dtype=torch.float64)} for row in rows]
    return aggregate(zip(updates, counts or [1] * len(rows), strict=True), FederationConfig(**settings))["w"].tolist()


def test_every_registered_rule_is_tested():
    assert AGGREGATORS.keys() == {config.aggregator for config in ROBUST} | {"fedavg"}


@every_rule
def test_equal_updates_come_back_as_they_are(config):
    update, _ = sites()[3]
    assert weights_hash(aggregate([(update, count) for count in range(1, 8)], config, BUFFERS)) == weights_hash(update)


@every_rule
def test_the_result_lies_between_the_updates_in_their_dtypes_and_leaves_them_alone(config):
    updates = sites()
    for name, value in aggregate(iter(updates), config, BUFFERS).items():
        sent = torch.stack([update[name] for update, _ in updates])
        assert (value.dtype, value.shape) == (sent.dtype, sent.shape[1:])
        assert (sent.amin(0) <= value).all() and (value <= sent.amax(0)).all()
    assert [weights_hash(update) for update, _ in updates] == [weights_hash(update) for update, _ in sites()]


@every_rule
def test_the_thread_count_does_not_change_a_bit(config):
    updates, before, hashes = sites(size=40_001), torch.get_num_threads(), set()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            hashes.add(weights_hash(aggregate(updates, config, BUFFERS)))
    finally:
        torch.set_num_threads(before)
    assert len(hashes) == 1


@every_rule
def test_too_few_or_unlike_updates_are_an_error(config):
    with pytest.raises(ValueError, match=f"at least {config.fewest_updates} update"):
        aggregate(sites(config.fewest_updates - 1), config)
    assert aggregate(sites(config.fewest_updates), config).keys() == sites()[0][0].keys()
    with pytest.raises(ValueError, match="'weight'"):
        aggregate(sites() + sites(1, size=1), config)


@every_robust_rule
@given(lie=st.sampled_from([1e4, -3e38, torch.inf, -torch.inf, torch.nan]), bad=st.sets(st.integers(0, 6), max_size=2))
def test_f_bad_sites_cannot_move_the_result_out_of_the_honest_range(config, lie, bad):
    updates = sites()
    honest = torch.stack([update["weight"] for site, (update, _) in enumerate(updates) if site not in bad])
    for site in bad:
        updates[site] = (updates[site][0] | {"weight": torch.full((6, 2), lie)}, 10**9)
    result = aggregate(updates, config, BUFFERS)["weight"]
    assert (honest.amin(0) <= result).all() and (result <= honest.amax(0)).all()


@every_robust_rule
def test_bad_buffers_neither_sway_the_deltas_nor_get_through(config):
    expected = aggregate(sites(), config, BUFFERS)["weight"]
    for site in range(7):
        updates = sites()
        updates[site][0]["variance"].fill_(-1e12)
        result = aggregate(updates, config, BUFFERS)
        assert result["weight"].equal(expected) and (result["variance"] >= 0).all()


def test_fedavg_weighs_by_samples():
    assert of_rows([[1, 10], [5, 2], [torch.nan, 9]], counts=[3, 1, 0]) == [2, 8]
    with pytest.raises(ValueError, match="with samples"):
        of_rows([[1]], counts=[0])


def test_counters_are_rounded_not_cut():
    updates = [({"n": torch.tensor(10, dtype=torch.int32)}, 1), ({"n": torch.tensor(11, dtype=torch.int32)}, 3)]
    assert aggregate(updates, FederationConfig(), ["n"])["n"].item() == 11


def test_fedavg_lets_go_of_each_update():
    seen = []

    def stream():
        for _ in range(20):
            assert sum(reference() is not None for reference in seen) <= 2
            tensor = torch.ones(3, dtype=torch.float64)
            seen.append(weakref.ref(tensor))
            yield {"w": tensor}, 1

    assert aggregate(stream(), FederationConfig())["w"].tolist() == [1, 1, 1]


def test_the_median_is_taken_entry_by_entry_and_between_the_middle_two():
    assert of_rows([[1, 9], [2, 0], [70, 4]], aggregator="median") == [2, 4]
    assert of_rows([[1], [2], [4], [70]], aggregator="median") == [3]


def test_the_trimmed_mean_drops_f_at_each_end():
    assert of_rows([[-50, 3], [1, 90], [2, 0], [6, 4], [70, 8]], aggregator="trimmed_mean") == [3, 5]


def test_multi_krum_scores_by_n_minus_f_minus_2_neighbours():
    # The scores are 17, 10, 10, 5, 13, so 0 is left out. With one more neighbour, 7 would be.
    assert of_rows([[0], [1], [4], [5], [7]], aggregator="multi_krum") == [4.25]


def test_mixing_replaces_each_update_by_the_mean_of_its_n_minus_f_nearest():
    # 0, 2, 10 become 1, 1, 6.
    assert of_rows([[0], [2], [10]], aggregator="median", mixing=True) == [1]
