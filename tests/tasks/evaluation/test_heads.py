"""Heads from sums: the fit, its cross-validation, what leaves a site, and what is concluded."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score

from jepaflow.configs.evaluation import VerificationConfig
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.evaluation.cross_validation import cross_validate
from jepaflow.tasks.evaluation.head import HeadFitter, HeadSums
from jepaflow.tasks.evaluation.head_scores import RAW, UNTRAINED, HeadScore
from jepaflow.tasks.evaluation.head_sums import Labelled
from jepaflow.tasks.evaluation.head_validation import Embedded
from jepaflow.tasks.evaluation.label_sources import InMemory
from jepaflow.tasks.evaluation.probes import compared, probe_features
from jepaflow.tasks.evaluation.protocol import choose_protocol, standardised

PIXELS, DIGITS = load_digits(return_X_y=True)
PIXELS = PIXELS.astype(np.float32)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def target_of(labels, name="label"):
    if labels.dtype.kind == "f":
        return Target(name=name, kind="regression", labelled=len(labels))
    classes = tuple(map(str, range(labels.max() + 1)))
    return Target(name=name, kind="classification", classes=classes, labelled=len(labels))


def labelled(labels, groups=None, fewest=1):
    groups, none = np.arange(len(labels)) if groups is None else groups, np.zeros(len(labels), bool)
    return Labelled([target_of(labels)], labels[None].astype(float), groups, none, ~none[None], fewest)


def validated(features, labels, **how):
    samples = labelled(labels, **how)
    sets = features if isinstance(features, dict) else {"embedding": features}
    return cross_validate(InMemory(samples, sets), samples.targets)["label"]


@settings(max_examples=20)
@given(st.integers(1, 39), st.integers(0, 9))
def test_sums_pooled_from_sites_equal_those_of_all_the_samples(cut, seed):
    x, y, weights = 5 + noise(40, 3, seed=seed), np.arange(40) % 3, np.array([1.0, 2.0, 7.0])
    pooled = HeadSums.pooled([HeadSums.of(x[rows], y[rows], weights) for rows in (slice(cut), slice(cut, None))])
    torch.testing.assert_close(vars(pooled), vars(HeadSums.of(x, y, weights)), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("count", [20, 300])
def test_a_number_is_fitted_as_by_scikit_learns_ridge_also_with_fewer_samples_than_features(count):
    y, known = DIGITS.astype(float), np.arange(count)
    head = HeadFitter(target_of(y), {0: HeadSums.of(PIXELS[known], y[known], np.empty(0))}).head(penalty=0.1)
    scaled = standardised(PIXELS, known)
    theirs = Ridge(0.1 * count).fit(scaled[known], y[known]).predict(scaled[-200:])
    np.testing.assert_allclose(head.predictions(PIXELS[-200:]), theirs, atol=0.01)


def test_on_real_digits_the_head_is_about_as_accurate_as_logistic_regression_and_as_sure():
    order = np.random.default_rng(0).permutation(len(DIGITS))
    known, new = order[:1000], order[1000:]
    head, scaled = validated(PIXELS[known], DIGITS[known]).head, standardised(PIXELS, known)
    theirs = LogisticRegression(C=0.1).fit(scaled[known], DIGITS[known]).score(scaled[new], DIGITS[new])
    accuracy = (head.predictions(PIXELS[new]) == DIGITS[new]).mean()
    assert accuracy > theirs - 0.015
    assert head.outputs(PIXELS[new])["probabilities"].max(1).mean() == pytest.approx(accuracy, abs=0.03)


@pytest.mark.parametrize("fewest", [1, 10])
def test_a_rare_class_is_found_and_a_yes_no_label_is_scored_by_auroc(fewest):
    labels = (np.arange(4000) % 21 == 0).astype(int)
    features = noise(4000, 8) + 0.4 * labels[:, None].astype(np.float32)
    assert LogisticRegression().fit(features, labels).predict(features)[labels == 1].mean() < 0.1
    found = validated(features, labels, fewest=fewest)
    score = HeadScore.of(found)
    assert score.metric == "auroc" and min(score.by_class.values()) > 0.6
    gaps = np.array([np.diff(found.fold_heads[row % 5].scores(x))[0] for row, x in enumerate(features)])
    assert score.value == pytest.approx(roc_auc_score(labels, gaps), abs=0.003)


def test_a_model_that_gains_on_the_common_class_and_loses_the_rare_ones_is_worse():
    labels = np.minimum(np.arange(3000) % 41, 2)
    rare_apart = noise(3000, 3) + 2 * np.eye(3, dtype=np.float32)[labels]
    common_apart = noise(3000, 3) + 8 * (labels == 2)[:, None].astype(np.float32)
    ours, theirs = validated(common_apart, labels), validated(rare_apart, labels)
    assert ours.by_class.unweighted().mean > theirs.by_class.unweighted().mean
    assert ours.gain_over(theirs).interval[1] < 0


@pytest.mark.parametrize("fewest", [1, 10])
def test_a_head_is_never_scored_on_a_group_that_it_was_fitted_on(fewest):
    groups = np.arange(1200) // 12
    labels, features = np.random.default_rng(0).integers(3, size=100)[groups], noise(100, 120)[groups]
    assert validated(features, labels).scores.mean > 0.95
    assert validated(features, labels, groups=groups, fewest=fewest).scores.interval()[0] < 1 / 3


def test_the_best_feature_set_is_chosen_and_the_others_are_reported():
    sets = {"noise": noise(200, 8), "pixels": PIXELS[:200], "half": PIXELS[:200, :16]}
    score = HeadScore.of(validated(sets, DIGITS[:200]))
    assert score.features == "pixels" and score.value > 0.9
    assert score.value > score.alternatives["half"] > score.alternatives["noise"]


def test_an_embedding_that_weights_its_features_on_purpose_is_better_not_standardised():
    centred = PIXELS - PIXELS.mean(0)
    leading = centred @ np.linalg.svd(centred, full_matrices=False)[2][:16].T
    embedding, samples = np.hstack([leading, noise(len(PIXELS), 500)])[:60], labelled(DIGITS[:60])
    standardised, kept = (
        cross_validate(InMemory(samples, {"embedding": embedding}, each), samples.targets)["label"].scores.mean
        for each in (True, False)
    )
    assert kept > standardised + 0.15


def test_choosing_among_feature_sets_of_noise_does_not_flatter_the_score():
    labels = np.arange(90) % 3
    runs = [validated({str(n): noise(90, 6, seed=8 * run + n) for n in range(8)}, labels) for run in range(4)]
    best_loser = np.mean([max(each.alternatives.values()) for each in runs])
    assert np.mean([each.scores.mean for each in runs]) < min(best_loser, 1 / 3 + 0.03)


@settings(max_examples=25, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 14), st.integers(0, 1), st.integers(-1, 2)), min_size=1, max_size=150))
def test_no_sum_that_leaves_a_site_nor_the_difference_of_two_is_over_a_few_samples(rows):
    groups, first, second = np.array(rows).T
    targets = [target_of(np.arange(2), "a"), target_of(np.arange(3), "b")]
    labels, held_out = np.array([first, np.where(second < 0, np.nan, second)]), groups < 3
    site = Labelled(targets, labels, groups, held_out, np.array([~held_out] * 2), fewest=3)
    # Each sample is a feature of its own, so a sum shows which samples it is over.
    features, cells = {"e": np.eye(len(groups), dtype=np.float32)}, []
    for sums in (
        each for found in site.sums(features, {"0": torch.ones(2), "1": torch.ones(3)}) for each in found.folds.values()
    ):
        cells += [set(np.flatnonzero(row > 0.5)) for row in sums.cross + sums.totals[:, None] * sums.mean]
    assert not any(0 < len(part) < 3 for one in cells for other in [set(), *cells] for part in [one - other])
    head = {"folds": torch.arange(6), "weight": torch.from_numpy(noise(6, 2, len(groups))), "bias": torch.zeros(6, 2)}
    sent = site.scores(
        features, {f"0/head/e.{key}": value for key, value in (head | {"known": torch.ones(6, 2) > 0}).items()}
    )
    counts = torch.cat([sent["0/head/e.counts"], sent["0/head/e.histograms"].flatten()])
    assert not ((counts > 0) & (counts < 3)).any() and not set(sent["0/head/e.groups"].tolist()) & set(groups)


def conclusion(ours, untrained, raw, labels, declared=None, adapted=False):
    rows = np.arange(len(labels))
    protocols = [choose_protocol(target_of(labels), labels.astype(float), rows, rows < 0, VerificationConfig())]
    sides = (Embedded({"e": each}) for each in (ours, untrained, raw))
    ours, untrained, raw = (probe_features(each, protocols, rows < 0) for each in sides)
    return compared(ours, {UNTRAINED: untrained, RAW: raw}, declared, adapted=adapted)


def test_a_model_that_learned_but_loses_to_the_raw_input_is_beaten_by_name():
    pixels = PIXELS[:290]
    found = conclusion(pixels[:, :24], pixels[:, :8], pixels, DIGITS[:290])
    assert found.gain.interval[0] > 0 and RAW in found.beaten
    assert [(each.cause, each.kind) for each in found.findings] == [("beaten_by_baseline", RAW)]
    untrained, raw = found.baselines
    assert (untrained.name, raw.name) == (UNTRAINED, RAW)
    assert untrained.value < found.head_scores[0].value < raw.interval[0]


def test_a_class_with_few_labels_and_one_that_is_never_found_are_warned_of():
    labels = np.where(np.arange(100) == 0, 2, np.arange(100) % 2)
    features = noise(100, 4) + 3 * np.eye(4, dtype=np.float32)[labels]
    found = conclusion(features, noise(100, 4), noise(100, 4), labels)
    evidence = {each.cause: each.evidence for each in found.findings}
    assert "'2' (0 of 1)" in evidence["class_never_found"] and "'2' (1)" in evidence["too_few_labels"]
    assert found.beaten is None and found.head_scores[0].by_class["2"] == 0


def test_labels_too_few_to_confirm_a_gain_leave_the_gate_to_the_label_free_check_unless_declared():
    labels = np.arange(40) % 2
    ours, untrained = (noise(40, 2, seed=gap) + gap / 10 * labels[:, None].astype(np.float32) for gap in (12, 6))
    found = conclusion(ours, untrained, untrained, labels)
    assert found.gain is None and found.heads and found.findings[-1].cause == "labels_inconclusive"
    assert conclusion(ours, untrained, untrained, labels, declared="label").gain.interval[0] < 0
    assert conclusion(ours, untrained, untrained, labels, adapted=True).gain.interval[0] < 0
    assert conclusion(ours, untrained, untrained, labels, declared="another").gain.samples == 0


def test_a_yes_no_label_with_one_positive_still_gets_a_head_and_a_warning():
    labels = (np.arange(60) == 0).astype(int)
    found = conclusion(noise(60, 4), noise(60, 4, seed=1), noise(60, 4, seed=2), labels)
    assert found.heads[0].classes == ("0", "1") and "class_never_found" in [each.cause for each in found.findings]
