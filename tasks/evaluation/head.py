"""Heads and probes: simple models fitted on frozen features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import linalg, optimize, special


@dataclass(frozen=True)
class Head:
    """scores = embeddings @ weight.T + bias, with any standardising folded in: `weight` is [K, D] and `bias` [K].

    With `classes` there is a score for each, and their softmax is the probabilities. Without, K is 1: the number.
    """

    target: str
    classes: tuple[str, ...]
    weight: np.ndarray
    bias: np.ndarray

    def scores(self, embeddings: np.ndarray) -> np.ndarray:
        return embeddings @ self.weight.T + self.bias

    def outputs(self, embeddings: np.ndarray) -> dict[str, np.ndarray]:
        scores = self.scores(embeddings)
        if not self.classes:
            return {"value": scores[:, 0].astype(np.float32)}
        probabilities = special.softmax(scores, 1).astype(np.float32)
        return {"label": np.array(self.classes)[scores.argmax(1)], "probabilities": probabilities}


# About the cross-entropy's curvature near the optimum, where most samples are fitted. It only sets the speed.
CURVATURE = 0.02
# A step that lowers the loss by less than this share is the last. Predictions then differ on 1 in 1,000 at most.
TOLERANCE = 1e-5
# With thousands of samples this one takes a third of the steps, and moves an accuracy by a tenth of a point.
ROUGH_TOLERANCE = 1e-3
ROUGH_FROM = 1000
MAX_STEPS = 200
# Whitening need not be exact: its covariance is taken over this many samples for each feature.
SAMPLES_A_FEATURE = 4


class Logistic:
    """For features [N, D] and labels that count from 0. What does not depend on the penalty is computed once."""

    def __init__(self, features: np.ndarray, labels: np.ndarray) -> None:
        self._labels, self._classes = labels, int(labels.max()) + 1
        self._mean = features.mean(0)
        self._x = self._centred = (features - self._mean).astype(np.float32, copy=False)
        self._root = None
        if len(features) < features.shape[1]:
            # The weights lie in the samples' span, where a root of their Gram matrix serves as N features.
            gram = (self._x @ self._x.T).astype(np.float64)
            self._root = _cholesky(gram, 1e-9)
            self._x = self._root.astype(np.float32)
        some = self._x[:: max(1, len(self._x) // (SAMPLES_A_FEATURE * self._x.shape[1]))]
        self._curvature = (some.T @ some) * (CURVATURE * len(self._x) / len(some))

    def fit(self, inverse_penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """The weight [K, D] and the bias [K]."""
        x, labels, rows = self._x, self._labels, np.arange(len(self._x))
        # scikit-learn gives two classes one weight vector. Two opposite ones of half its length cost half as much.
        penalty = (2 if self._classes == 2 else 1) / inverse_penalty
        whiten = linalg.lapack.strtri(_cholesky(self._curvature, penalty), lower=True, overwrite_c=True)[0]
        bias_scale = (CURVATURE * len(x)) ** -0.5

        def unpacked(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            table = point.astype(np.float32).reshape(self._classes, -1)
            return table[:, :-1] @ whiten, table[:, -1] * bias_scale

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            weight, bias = unpacked(point)
            scores = np.ascontiguousarray((x @ weight.T).T) + bias[:, None]
            scores -= scores.max(0)
            slope = np.exp(scores)
            totals = slope.sum(0)
            value = (np.log(totals) - scores[labels, rows]).sum(dtype=np.float64)
            slope /= totals
            slope[labels, rows] -= 1
            gradient = np.column_stack([(slope @ x + penalty * weight) @ whiten.T, slope.sum(1) * bias_scale])
            return value + penalty / 2 * np.square(weight).sum(dtype=np.float64), gradient.ravel().astype(np.float64)

        start = np.zeros(self._classes * (x.shape[1] + 1))
        limits = {"ftol": TOLERANCE if len(x) < ROUGH_FROM else ROUGH_TOLERANCE, "maxiter": MAX_STEPS}
        weight, bias = unpacked(optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=limits).x)
        if self._root is not None:
            mix = linalg.solve_triangular(self._root, weight.T, trans="T", lower=True, check_finite=False)
            weight = mix.T.astype(np.float32) @ self._centred
        return weight, bias - weight @ self._mean


def _cholesky(matrix: np.ndarray, ridge: float) -> np.ndarray:
    """Of matrix + ridge · I. The ridge is raised until it outweighs the rounding in the matrix."""
    ridge = max(ridge, 1e-6 * float(matrix.diagonal().mean()))
    while True:
        shifted = matrix.copy()
        shifted.flat[:: len(matrix) + 1] += ridge
        try:
            return linalg.cholesky(shifted, lower=True, overwrite_a=True, check_finite=False)
        except linalg.LinAlgError:
            ridge *= 10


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
