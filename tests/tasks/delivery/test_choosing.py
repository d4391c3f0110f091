"""A site's choice among its three models, and what it tells of them."""

from dataclasses import replace

import numpy as np
import pytest

from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.delivery.choosing import Option, compared, interval_of, site_scores
from jepaflow.tasks.delivery.personal import Space, personal_heads
from jepaflow.tasks.evaluation.cross_validation import NO_FOLD, Validated
from jepaflow.tasks.evaluation.head import HeadFitter, HeadSums
from jepaflow.tasks.evaluation.head_sums import Labelled
from jepaflow.tasks.evaluation.scores import ClassScores

TARGET = Target(name="cell", kind="classification", classes=("a", "b", "c"), labelled=0)


def result(sizes, recall):
    classes, counts = np.arange(len(sizes)), np.array(sizes)
    scores = ClassScores(0 * classes, classes, classes, recall * counts, counts, True)
    return Validated(TARGET, "balanced_accuracy", None, counts, scores, scores, fold_heads=dict.fromkeys(range(5)))


@pytest.mark.parametrize(
    ("labels", "alone", "best"), [(5, 0.75, "personal"), (5, 0.85, "alone"), (10, 0.75, "alone"), (10, 0.7, "personal")]
)
def test_the_best_wins_but_few_labels_must_show_a_clear_lead(labels, alone, best):
    recalls = {"shared": 0.6, "alone": alone, "personal": 0.7}
    found = {name: Option(None, [], {"cell": result([labels] * 3, recall)}) for name, recall in recalls.items()}
    assert next(iter(compared(found))) == best


@pytest.mark.parametrize(
    ("sizes", "named", "shown"),
    [((20, 12, 10), "abc", "abc"), ((20, 12, 3), "abc", "a"), ((20, 12, 10), "ab", "ab"), ((4, 4, 4), "", "")],
)
def test_no_recall_is_told_or_can_be_worked_out_from_under_a_cell(sizes, named, shown):
    told = site_scores({"shared": result(sizes, 0.5)}, 10, [TARGET.model_copy(update={"classes": tuple(named)})])
    assert (told.scores, "".join(told.by_class["shared"])) == ({"shared": 0.5}, shown)


def test_a_class_with_one_label_widens_the_interval_by_no_more_than_its_share():
    classes = np.r_[np.arange(400) % 2, 2]
    ones = np.ones(401)
    scores = ClassScores(0 * classes, np.arange(401), classes, ones, ones, True)
    low, high = interval_of(replace(result([200, 200, 1], 1.0), scores=scores))
    assert scores.interval()[0] < 0.5 and 0.65 < low < 2 / 3 and high == 1


def test_no_score_is_told_of_under_a_cell():
    told = site_scores({"alone": result((3, 3, 3), 0.5)}, 10, [TARGET])
    assert (told.uses, told.scores, told.n) == ("alone", {}, None)


def shifted_site(target, labels_of):
    """The others' head is for centred features. This site's are far from those, and it has 12 labels."""
    draw = np.random.default_rng(0)
    truth = draw.integers(3, size=600)
    x = (4 * np.eye(8)[truth] + draw.normal(size=(600, 8))).astype(np.float32)
    centred, weights = (x[:300] - x.mean(0)) / x.std(0).mean(), np.ones(len(target.classes))
    pooled = HeadFitter(target, {0: HeadSums.of(centred, truth[:300].astype(float), weights)}, standardise=False).head()
    own, truth = 3 * x[300:] + 20 * np.eye(8, dtype=np.float32)[0], truth[300:]
    rows, labels = labels_of(truth)
    labelled = Labelled([target], labels[None], np.arange(12), np.zeros(12, bool), np.ones((1, 12), bool))
    space, unlabelled = Space(own[rows], own, False), ~np.isin(np.arange(300), rows)
    return (
        personal_heads(labelled, 0, dict.fromkeys(range(NO_FOLD + 1), pooled), space, space, unlabelled),
        own,
        truth,
        space,
        labelled,
        pooled,
    )


def test_a_shifted_site_learns_a_class_that_it_has_no_label_of():
    def of_two_classes(truth):
        rows = np.flatnonzero(truth < 2)[:12]
        return rows, truth[rows].astype(float)

    heads, x, truth, space, labelled, pooled = shifted_site(TARGET, of_two_classes)
    assert (pooled.predictions(x) == truth).mean() < 0.5 < 0.95 < (heads[NO_FOLD].predictions(x) == truth).mean()
    flipped = replace(labelled, labels=np.where(labelled.folds == 0, 1 - labelled.labels, labelled.labels))
    unlabelled = ~(x[:, None] == space.labelled).all(2).any(1)
    again = personal_heads(flipped, 0, dict.fromkeys(range(NO_FOLD + 1), pooled), space, space, unlabelled)
    assert (again[0].predictions(x) == heads[0].predictions(x)).mean() > 0.99  # a fold's head never saw its labels


def test_a_number_keeps_the_sites_own_level():
    number = Target(name="size", kind="regression", labelled=0)
    heads, x, truth, *_ = shifted_site(number, lambda truth: (np.arange(12), 100.0 + truth[:12]))
    assert np.abs(heads[NO_FOLD].predictions(x) - 100 - truth).mean() < 0.35
