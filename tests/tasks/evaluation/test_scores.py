import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.evaluation import VerificationConfig
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.evaluation.held_out import alignment_score, reciprocal_ranks
from jepaflow.tasks.evaluation.protocol import choose_protocol
from jepaflow.tasks.evaluation.scores import Scores, paired_gain
from jepaflow.tasks.verification.checks import gain_check


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9)), min_size=1), st.integers(0, 9))
def test_scores_merged_from_sites_equal_pooled_ones(rows, cut):
    groups, values = np.array(rows).T
    merged, pooled = (
        Scores.of(groups[:cut], values[:cut]) + Scores.of(groups[cut:], values[cut:]),
        Scores.of(groups, values),
    )
    assert all((vars(merged)[name] == column).all() for name, column in vars(pooled).items())


def test_copies_within_a_group_do_not_narrow_the_interval():
    values = np.random.default_rng(0).random(10)
    copied = Scores.of(np.repeat(np.arange(10), 100), np.repeat(values, 100))
    assert copied.interval() == pytest.approx(Scores.of(np.arange(10), values).interval())


def test_with_five_groups_the_interval_still_covers_about_95_percent():
    draws = np.random.default_rng(0).normal(size=(100, 5))
    covered = [low < 0 < high for low, high in (Scores.of(np.arange(5), draw).interval() for draw in draws)]
    assert np.mean(covered) >= 0.9


def check(ours, theirs, higher_is_better=True):
    groups = np.arange(len(ours))
    return gain_check(paired_gain("score", higher_is_better, Scores.of(groups, ours), Scores.of(groups, theirs)))


def test_a_gain_must_be_clear_and_real():
    base, noise = np.full(100, 0.5), np.tile([0.4, -0.4], 50)
    assert check(base + 0.1, base).result == "pass"
    assert check(base + 0.1, base, higher_is_better=False).result == "fail"
    assert check(base, base).result == "fail"
    assert check(base + 1e-4, base).result == "fail"
    assert check(base + 0.04 + noise, base).result == "inconclusive"


def test_inconclusive_says_how_much_data_would_do():
    noisy = np.tile([0.94, 0.14], 250)
    reason = check(noisy[:100], np.full(100, 0.5)).reason
    needed = int(reason.split("about ")[1].split()[0])
    assert 300 < needed < 500
    assert check(noisy, np.full(500, 0.5)).result == "pass"
    assert "30 in 4 are needed" in check(np.ones(10), np.zeros(10)).reason


def test_the_alignment_score_jumps_at_the_threshold():
    assert [alignment_score(cosine, 0.5) for cosine in (1.0, 0.5, 0.25)] == [100, 75, 25]


def test_retrieval_gives_a_constant_the_worst_score():
    targets = torch.randn(8, 2, 4, generator=torch.Generator().manual_seed(0))
    assert reciprocal_ranks(targets, targets).tolist() == [1] * 8
    for useless in (torch.ones(8, 2, 4), torch.full((8, 2, 4), torch.nan)):
        assert reciprocal_ranks(useless, useless).tolist() == [1 / 8] * 8


def protocol(labelled):
    rows = np.arange(2000)
    labels = np.where(rows < labelled, rows % 2, np.nan)
    target = Target(name="class", kind="classification", classes=("a", "b"), labelled=labelled)
    return choose_protocol(target, labels, rows // 4, rows // 4 % 10 == 0, VerificationConfig())


def test_scarce_labels_are_cross_validated_by_group_and_all_scored():
    assert protocol(2000).name == "held out"
    assert protocol(29) is None and protocol(30)
    scarce = protocol(200)
    assert scarce.name == "cross-validated"
    assert sorted(np.concatenate([new for _, new in scarce.splits])) == list(range(200))
    assert not any(set(scarce.groups[known]) & set(scarce.groups[new]) for known, new in scarce.splits)


@pytest.mark.parametrize("kind", ["few_label", "knn"])
def test_a_probe_reads_what_is_there_and_nothing_from_noise(kind):
    scarce, noise = protocol(200), np.random.default_rng(0).normal(size=(2000, 5))
    assert scarce.scores(noise + 3 * (np.arange(2000) % 2)[:, None], kind).mean > 0.95
    assert scarce.scores(noise, kind).mean < 0.62
