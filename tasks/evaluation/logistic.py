"""Multinomial logistic regression, with scikit-learn's objective: C · Σ cross-entropy + ½‖W‖².

Frozen features are strongly correlated, so plain L-BFGS needs hundreds of steps. In coordinates that whiten them it
needs a few dozen, to the same optimum.
"""

import numpy as np
from scipy import linalg, optimize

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
