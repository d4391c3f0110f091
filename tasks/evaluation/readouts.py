"""Simple models fitted on frozen, standardised features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from jepaflow.tasks.evaluation.logistic import Logistic

NEIGHBOURS = 10
RIDGE_PENALTIES = np.logspace(-1, 4, 11)
INVERSE_PENALTIES = (0.01, 0.1, 1.0)
# The penalty is chosen on this many of the known samples; with under a tenth of that, the choice would be noise.
TUNING_SAMPLES = 2500
# Pure standardising blows a nearly dead feature up into noise, which would hurt raw pixels most, and flatter us.
VARIANCE_FLOOR = 0.05
QUERIES_AT_ONCE = 1024


@dataclass(frozen=True)
class Linear:
    """`weight` is [K, D]. `classes` gives the label of each of its rows, and is None for a number."""

    weight: np.ndarray
    bias: np.ndarray
    classes: np.ndarray | None

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self.decide(features @ self.weight.T)

    def decide(self, products: np.ndarray) -> np.ndarray:
        scores = products + self.bias
        return scores[:, 0] if self.classes is None else self.classes[scores.argmax(1)]


def scaling(known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What to subtract from features, and then divide them by."""
    variance = known.var(0)
    return known.mean(0), np.sqrt(variance + VARIANCE_FLOOR * variance.mean() + 1e-12)


def standardised(features: np.ndarray, known: np.ndarray) -> np.ndarray:
    """All the features, scaled by the statistics of the rows `known`."""
    mean, scale = scaling(features[known])
    return (features - mean) / scale


def linear(known: np.ndarray, labels: np.ndarray, classify: bool) -> Linear:
    """Logistic regression for classes, ridge regression for a number."""
    if not classify:
        from sklearn.linear_model import RidgeCV  # a second to import, which classes can do without

        ridge = RidgeCV(RIDGE_PENALTIES).fit(known.astype(np.float64), labels)
        return Linear(ridge.coef_[None], np.array([ridge.intercept_]), None)
    return next(_logistic(known, labels, [_best_inverse_penalty(known, labels)]))


def nearest(known: np.ndarray, labels: np.ndarray, new: np.ndarray, classify: bool) -> np.ndarray:
    """The nearest known samples vote, each by the inverse of its distance."""
    half_lengths, guesses = np.einsum("nd,nd->n", known, known) / 2, []
    classes, places = np.unique(labels, return_inverse=True)
    for start in range(0, len(new), QUERIES_AT_ONCE):
        asked = new[start : start + QUERIES_AT_ONCE]
        closeness = asked @ known.T
        closeness -= half_lengths
        closest, rows = (each.numpy() for each in torch.from_numpy(closeness).topk(min(NEIGHBOURS, len(known))))
        squares = np.einsum("nd,nd->n", asked, asked)[:, None] - 2 * closest
        votes = np.maximum(squares, 1e-12) ** -0.5
        if classify:
            totals = np.zeros((len(asked), len(classes)))
            np.add.at(totals, (np.arange(len(asked))[:, None], places[rows]), votes)
            guesses.append(classes[totals.argmax(1)])
        else:
            guesses.append(np.average(labels[rows], 1, votes))
    return np.concatenate(guesses)


def _best_inverse_penalty(known: np.ndarray, labels: np.ndarray) -> float:
    """From the strongest penalty, which is the quickest to fit, until a weaker one does worse."""
    if len(known) < TUNING_SAMPLES // 10:
        return INVERSE_PENALTIES[1]
    end = min(len(known), TUNING_SAMPLES)
    fit, check = slice(end // 4, end), slice(end // 4)
    right: list[int] = []
    for model in _logistic(known[fit], labels[fit], INVERSE_PENALTIES):
        right.append(int((model(known[check]) == labels[check]).sum()))
        if right[-1] < max(right):
            break
    return INVERSE_PENALTIES[np.argmax(right)]


def _logistic(known: np.ndarray, labels: np.ndarray, inverse_penalties: Sequence[float]) -> Iterator[Linear]:
    classes, places = np.unique(labels, return_inverse=True)
    problem = Logistic(known, places)
    return (Linear(*problem.fit(inverse_penalty), classes) for inverse_penalty in inverse_penalties)
