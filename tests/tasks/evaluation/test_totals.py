import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jepaflow.models.statistics.moments import Moments
from jepaflow.tasks.evaluation.head import HeadSums
from jepaflow.tasks.evaluation.scores import ClassScores
from jepaflow.tasks.evaluation.totals import additive, from_additive
from jepaflow.tasks.sharding.tensors import add_prefixes, strip_prefix

SIZES = st.lists(st.integers(0, 12), min_size=3, max_size=4).filter(any)
QUICK = settings(derandomize=True, deadline=None, max_examples=25)


def total_of(parts):
    parts = [additive(part, (6, 3), bytes([site])) for site, part in enumerate(parts)]
    return from_additive({name: sum(part[name].double() for part in parts) for name in parts[0]}, len(parts))


@QUICK
@given(SIZES)
def test_the_total_has_the_moments_and_head_sums_of_all_samples(sizes):
    draw, weights = np.random.default_rng(sum(sizes)), np.array([1.0, 2.0, 5.0])
    sites = [(draw.normal(3 * site, 1, (size, 4)), draw.integers(3, size=size)) for site, size in enumerate(sizes)]

    def sums(x, y):
        heads = HeadSums.of(x, y, weights) if len(x) else HeadSums.empty(4, 3)
        return Moments.of(torch.from_numpy(x)).tensors("moments") | add_prefixes(heads=vars(heads))

    total, expected = total_of([sums(*site) for site in sites]), sums(*map(np.concatenate, zip(*sites, strict=True)))
    torch.testing.assert_close(total, expected, rtol=1e-4, atol=1e-3)


@QUICK
@given(SIZES)
def test_the_total_has_each_class_score_of_all_samples(sizes):
    draw = np.random.default_rng(sum(sizes))
    limits = {"folds": 6, "groups": 2**62, "classes": 3, "sums": 2}
    sites = [
        {key: draw.integers(top, size=n) for key, top in limits.items()} | {"counts": np.ones(n, int)} for n in sizes
    ]
    total = total_of([add_prefixes(part={key: torch.from_numpy(x) for key, x in site.items()}) for site in sites])
    found = ClassScores(**{key: x.numpy() for key, x in strip_prefix(total, "part").items()}, share=True)
    expected = ClassScores.joined([ClassScores(**site, share=True) for site in sites])
    for fold in range(6):
        assert found[found.folds == fold].by_class() == expected[expected.folds == fold].by_class()
