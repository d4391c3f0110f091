"""The probes against scikit-learn's, on real digits."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.evaluation.protocol import NEIGHBOURS, Protocol, nearest, standardised
from jepaflow.tasks.evaluation.scores import Scores

PIXELS, DIGITS = load_digits(return_X_y=True)
FEATURES = standardised(PIXELS, np.arange(1200)).astype(np.float32)


@pytest.mark.parametrize("classes", [2, 10])
def test_the_few_label_probe_is_scikit_learns_logistic_regression(classes):
    labels, new = (DIGITS % classes).astype(float), np.arange(1200, 1797)
    known = np.concatenate([np.flatnonzero(labels == each)[:5] for each in range(classes)])
    target = Target(name="digit", kind="classification", classes=tuple("0123456789"[:classes]), labelled=1797)
    ours = Protocol(target, "held out", labels, np.arange(1797), ((known, new),), 5).scores(PIXELS, "few_label")
    scaled = standardised(PIXELS, known)
    theirs = LogisticRegression(C=0.1).fit(scaled[known], labels[known]).score(scaled[new], labels[new])
    assert ours.mean == pytest.approx(theirs, abs=0.005)


@pytest.mark.parametrize("model", [KNeighborsClassifier, KNeighborsRegressor])
def test_neighbours_vote_as_scikit_learns(model):
    ours = nearest(FEATURES[:500], DIGITS[:500], FEATURES[1500:], model is KNeighborsClassifier)
    theirs = model(NEIGHBOURS, weights="distance").fit(FEATURES[:500], DIGITS[:500]).predict(FEATURES[1500:])
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_an_accuracys_interval_covers_the_truth_and_is_never_empty():
    draws = np.random.default_rng(0).random((100, 60)) < 0.93
    intervals = [Scores.of(np.arange(60), draw).share_interval() for draw in draws]
    assert np.mean([low < 0.93 < high for low, high in intervals]) >= 0.92
    assert 0.9 < Scores.of(np.arange(60), np.ones(60)).share_interval()[0] < 0.96
