"""How much of some attributes a linear read-out of the features recovers, from the joint moments of each fold."""

import functools
import math
import operator
from collections.abc import Sequence

import torch
from scipy import special
from torch import Tensor

from jepaflow.configs.section import Value
from jepaflow.models.statistics.moments import Moments
from jepaflow.models.statistics.spectrum import ROUNDING, principal_axes

CONFIDENCE = 0.95
# Ridges to choose from, on standardised features: from plain least squares to predicting little but the mean.
RIDGES = torch.logspace(-6, 3, 19, dtype=torch.float64)
# Plain GCV picks too small a ridge when features outnumber samples; Kim and Gu (2004) count each parameter as 1.4.
GCV_CAUTION = 1.4


class Energy(Value):
    """`energy_ratio` and its `interval` are cross-fitted. NaN stands for a figure that the samples cannot give."""

    energy_ratio: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    in_sample: float = math.nan
    samples: int = 0


class Readout:
    """Each fold's moments are of rows [features, attribute columns]; no fold is empty."""

    def __init__(self, folds: Sequence[Moments], features: int) -> None:
        self.folds, self.features = folds, features
        self.whole = functools.reduce(operator.add, folds)
        covariance = self.whole.covariance()
        variances = covariance.diagonal()
        self.varies = variances > ROUNDING * self.whole.mean.square()
        self.scale = variances.rsqrt().where(self.varies, 0)[:features]
        self.finite = self.whole.is_finite()
        if self.finite:
            gram, cross = self._standardised(covariance)
            self.eigenvalues, axes = principal_axes(gram)
            self.coefficients = (axes * self.eigenvalues.rsqrt()).T @ cross
        self.errors: dict[float, Tensor] = {}

    def varying(self, columns: Sequence[int]) -> list[int]:
        return [column for column in columns if self.varies[self.features + column]]

    def energies(self, columns: list[int]) -> list[Energy]:
        """For the columns of one attribute together, weighted by their variances, and then for each alone."""
        parts = [columns, *([column] for column in columns)]
        if not self.finite:
            return [Energy(samples=self.whole.count)] * len(parts)
        ridge = self._best_ridge(columns)
        return [self._energy(part, ridge) for part in parts]

    def _energy(self, columns: list[int], ridge: float) -> Energy:
        count, variance = self.whole.count, self._variance(columns)
        in_sample = min(1.0, float(self.coefficients[:, columns].square().sum()) / variance)
        if len(self.folds) < 2:
            return Energy(in_sample=in_sample, samples=count)
        if ridge not in self.errors:
            self.errors[ridge] = self._held_out_errors(ridge)
        errors = self.errors[ridge][:, columns].sum(1)
        unexplained = float(errors.sum()) / (count * variance)
        margin = _margin(errors, self._totals()[:, columns].sum(1))
        low, ratio, high = (min(1.0, max(0.0, 1 - unexplained + side * margin)) for side in (-1, 0, 1))
        return Energy(energy_ratio=ratio, interval=(low, high), in_sample=in_sample, samples=count)

    def _variance(self, columns: list[int]) -> float:
        return float(self.whole.scatter.diagonal()[self.features :][columns].sum()) / self.whole.count

    def _standardised(self, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """The features' covariance [K, K] and their covariance with the attributes [K, A]."""
        rows = covariance[: self.features] * self.scale[:, None]
        return rows[:, : self.features] * self.scale, rows[:, self.features :]

    def _best_ridge(self, columns: list[int]) -> float:
        """By generalised cross-validation (Golub, Heath and Wahba, 1979)."""
        kept = self.eigenvalues / (self.eigenvalues + RIDGES[:, None])
        explained = (kept * (2 - kept)) @ self.coefficients[:, columns].square().sum(1)
        freedom = self.whole.count - 1 - GCV_CAUTION * kept.sum(1)
        risk = (self._variance(columns) - explained) / freedom.square()
        return float(RIDGES[risk.where(freedom > 0, math.inf).argmin()])

    def _held_out_errors(self, ridge: float) -> Tensor:
        """[folds, A]: each fold's squared error under the read-out that is fitted on the others."""
        errors = []
        for fold in self.folds:
            rest = self.whole - fold
            gram, cross = self._standardised(rest.covariance())
            gram.diagonal().add_(ridge)
            weights = self.scale[:, None] * torch.cholesky_solve(cross, torch.linalg.cholesky_ex(gram).L)
            residual = torch.cat([-weights, torch.eye(cross.shape[1], dtype=weights.dtype)])
            offset = (fold.mean - rest.mean) @ residual
            errors.append((residual * (fold.scatter @ residual)).sum(0) + fold.count * offset.square())
        return torch.stack(errors)

    def _totals(self) -> Tensor:
        """[folds, A]: each fold's sum of squares about the mean of all samples."""
        totals = [fold.scatter.diagonal() + fold.count * (fold.mean - self.whole.mean).square() for fold in self.folds]
        return torch.stack(totals)[:, self.features :]


def _margin(errors: Tensor, totals: Tensor) -> float:
    """Half of Student's interval for Σerrors / Σtotals, with the folds as clusters."""
    folds = len(errors)
    deviations = (errors - totals * errors.sum() / totals.sum()) / totals.mean()
    return float(special.stdtrit(folds - 1, (1 + CONFIDENCE) / 2) * deviations.std().item() / math.sqrt(folds))
