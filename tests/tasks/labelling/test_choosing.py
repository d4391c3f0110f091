import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from jepaflow.tasks.data.labels.suggested import Reason
from jepaflow.tasks.labelling.choosing import choose, doubted_labels, placed


@pytest.fixture(scope="module")
def digits():
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return placed(x[order]), y[order]


def with_labels(truth, rows):
    return np.where(np.isin(np.arange(len(truth)), rows), truth, np.nan)


def chosen(points, labels, count):
    return choose(points, labels, np.isnan(labels), count, has_classes=True)


def those(picked, reason):
    return [row for row in picked if picked[row] == reason]


def accuracy(points, truth, rows):
    return KNeighborsClassifier(1).fit(points[rows], truth[rows]).predict(points) == truth


def test_the_first_batch_teaches_more_than_random_labels(digits):
    points, truth = digits
    picked = chosen(points, with_labels(truth, []), 30)
    assert sorted(those(picked, Reason.RANDOM)) == list(range(10)) and len(those(picked, Reason.TYPICAL)) == 20
    random = [accuracy(points, truth, rows).mean() for rows in np.arange(300).reshape(10, 30)]
    assert accuracy(points, truth, list(picked)).mean() > max(random)


def test_unsure_samples_are_those_that_the_labels_so_far_get_wrong(digits):
    points, truth = digits
    unsure, right = (
        those(chosen(points, with_labels(truth, range(100)), 90), Reason.UNSURE),
        accuracy(*digits, range(100)),
    )
    assert len(unsure) == 30 and 1 - right[unsure].mean() > 2 * (1 - right.mean())


def test_a_class_with_no_label_or_few_is_asked_for(digits):
    points, truth = digits
    others, zeros = np.flatnonzero(truth != 0)[:200], np.flatnonzero(truth == 0)
    new = those(chosen(points, with_labels(truth, others), 20), Reason.MAYBE_A_NEW_CLASS)
    assert 0 in truth[new]
    rare = those(chosen(points, with_labels(truth, [*others, *zeros[:2]]), 30), Reason.MAYBE_A_RARE_CLASS)
    assert truth[rare].tolist() == [0] * 5


def test_changed_labels_are_doubted_and_few_others(digits):
    points, truth = digits
    labels = with_labels(truth, range(300))
    labels[:20] = (labels[:20] + 3) % 10
    doubted = doubted_labels(points, labels)
    found = [row for row in doubted if row < 20]
    assert len(found) >= 17 and len(doubted) - len(found) <= 8
    assert np.mean([doubted[row] == truth[row] for row in found]) > 0.8


@given(
    st.lists(st.sampled_from([np.nan, np.nan, 0, 3, 4]), min_size=1, max_size=30), st.integers(1, 35), st.integers(1, 9)
)
def test_any_labels_give_as_many_unlabelled_samples_as_were_asked_for(labels, count, distinct):
    labels = np.array(labels, float)
    points = placed(np.random.default_rng(0).normal(size=(distinct, 3))[np.arange(len(labels)) % distinct])
    picked = chosen(points, labels, count)
    assert len(picked) == min(count, np.isnan(labels).sum()) and np.isnan(labels[list(picked)]).all()
    assert all(labels[row] != other for row, other in doubted_labels(points, labels).items())
