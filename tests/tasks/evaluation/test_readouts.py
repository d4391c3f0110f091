"""The quick read-outs against scikit-learn's, on real digits."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from jepaflow.tasks.evaluation.head import NEIGHBOURS, Logistic, nearest, standardised
from jepaflow.tasks.evaluation.scores import Scores

PIXELS, DIGITS = load_digits(return_X_y=True)
FEATURES = standardised(PIXELS, np.arange(1200)).astype(np.float32)


@pytest.mark.parametrize(("known", "classes"), [(50, 10), (50, 2), (500, 2), (1200, 10)])
def test_logistic_regression_predicts_as_scikit_learns(known, classes):
    x, y = FEATURES[:known], DIGITS[:known] % classes
    weight, bias = Logistic(x, y).fit(0.1)
    theirs = LogisticRegression(C=0.1, tol=1e-7, max_iter=1000).fit(x, y).predict(FEATURES[1200:])
    assert ((FEATURES[1200:] @ weight.T + bias).argmax(1) == theirs).mean() >= 0.99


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
