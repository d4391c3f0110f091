"""A linear head on frozen features, fitted in closed form from sums, so that it is the same at one site or at many.

Classes are told apart by linear discriminant analysis with a ridge penalty and equal weight for every class
(Friedman, 1989). With enough labels, its scores are then recombined by logistic regression. A number is predicted by
ridge regression.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import linalg, special
from torch import Tensor

from jepaflow.models.statistics.moments import outer_products
from jepaflow.tasks.data.prepared import Target

# The name of a model's feature set, where it offers only one.
EMBEDDING = "embedding"
# Added to the covariance of standardised features. They are tried in this order, until one does worse.
PENALTIES = tuple(np.logspace(1.5, -4, 12).tolist())
# The penalty is chosen on this many classes, so that a thousand cost no more.
MAX_TUNED_CLASSES = 32
# Pure standardising blows a nearly dead feature up into noise, which would hurt raw pixels most, and flatter us.
VARIANCE_FLOOR = 0.05
# The bias of a class that a head had no label of.
NEVER = -1e9
# For `Head.refined`: the samples simulated of each class, and how many samples' worth of the pooled covariance it gets.
SIMULATED = 100
POOLED_SAMPLES = 5
REFINING_INVERSE_PENALTY = 5.0


@dataclass(frozen=True)
class Head:
    """scores = embeddings @ weight.T + bias, with any standardising folded in: `weight` is [K, D] and `bias` [K].

    With `classes` there is a score for each, and their softmax is the probabilities. Without, K is 1: the number.
    `features` names the model's feature set that it reads.
    """

    target: str
    classes: tuple[str, ...]
    weight: np.ndarray
    bias: np.ndarray
    features: str = EMBEDDING

    def scores(self, embeddings: np.ndarray) -> np.ndarray:
        return embeddings @ self.weight.T + self.bias

    def predictions(self, embeddings: np.ndarray) -> np.ndarray:
        """Each sample's place in `classes`, or its number."""
        scores = self.scores(embeddings)
        return scores.argmax(1) if self.classes else scores[:, 0]

    def outputs(self, embeddings: np.ndarray) -> dict[str, np.ndarray]:
        scores = self.scores(embeddings)
        if not self.classes:
            return {"value": scores[:, 0].astype(np.float32)}
        probabilities = special.softmax(scores, 1).astype(np.float32)
        return {"label": np.array(self.classes)[scores.argmax(1)], "probabilities": probabilities}

    def for_classes(self, classes: Sequence[str]) -> "Head":
        """With a score for each of these. It never predicts one that it does not know."""
        if not self.classes:
            return self
        places = {name: place for place, name in enumerate(self.classes)}
        rows = [places.get(name, -1) for name in classes]
        weight, bias = np.pad(self.weight, ((0, 1), (0, 0))), np.append(self.bias, NEVER)
        return replace(self, classes=tuple(classes), weight=weight[rows], bias=bias[rows])

    def refined(self, moments: np.ndarray) -> "Head":
        """Discriminant analysis assumes that all classes spread alike, which costs up to two points. So its outputs are
        recombined by a logistic regression, on normal samples with each class's own mean and covariance.

        `moments` is [K, K + 1, K + 1]: for each class, Σ z zᵀ over z = [embedding @ weight.T, 1].
        """
        from sklearn.linear_model import LogisticRegression  # a second to import

        known = np.flatnonzero(moments[:, -1, -1])
        counts = moments[known, -1:, -1:]
        means = moments[known, -1:, :-1] / counts
        scatters = moments[known, :-1, :-1] - counts * means.transpose(0, 2, 1) @ means
        pooled = (scatters / counts).mean(0)
        variances, axes = np.linalg.eigh((scatters + POOLED_SAMPLES * pooled) / (counts + POOLED_SAMPLES))
        roots = axes * np.sqrt(variances.clip(0))[:, None] @ axes.transpose(0, 2, 1)
        normal = np.random.default_rng(0).standard_normal((len(known), SIMULATED, len(self.classes)))
        normal = np.linalg.qr(normal - normal.mean(1, keepdims=True))[0] * math.sqrt(SIMULATED)
        outputs = np.concatenate(means + normal @ roots)
        centre, (variances, axes) = outputs.mean(0), np.linalg.eigh(np.cov(outputs.T))
        if len(known) < 3 or not variances[-1] > 0:
            return self
        whiten = axes / np.sqrt(variances + 1e-4 * variances[-1])
        model = LogisticRegression(C=REFINING_INVERSE_PENALTY, tol=1e-3, max_iter=1000)
        mix = model.fit((outputs - centre) @ whiten, np.repeat(known, SIMULATED)).coef_ @ whiten.T
        classes = tuple(self.classes[place] for place in known)
        head = replace(self, classes=classes, weight=mix @ self.weight, bias=model.intercept_ - mix @ centre)
        return head.for_classes(self.classes)

    def served(self, sharpness: float) -> "Head":
        """With only the classes that it had labels of, and their scores multiplied by `sharpness`."""
        if not self.classes:
            return self
        known = self.for_classes([name for name, bias in zip(self.classes, self.bias, strict=True) if bias > NEVER])
        return replace(known, weight=sharpness * known.weight, bias=sharpness * known.bias)


@dataclass(frozen=True)
class HeadSums:
    """Weighted sums over some samples' features x [D] and label columns y [K], which are one-hot or one number.

    `scatter` is Σ w (x − mean)(x − mean)ᵀ, `totals` Σ w y, and `cross` Σ w y (x − mean)ᵀ. The two matrices are float32.
    """

    count: Tensor
    weight: Tensor
    mean: Tensor
    scatter: Tensor
    totals: Tensor
    cross: Tensor

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray, class_weights: np.ndarray) -> "HeadSums":
        """`class_weights` is empty for a number."""
        x, y = torch.from_numpy(features).float(), torch.from_numpy(labels).double()
        classes = len(class_weights)
        places = y.long() if classes else torch.zeros(len(y), dtype=torch.int64)
        weights = torch.from_numpy(class_weights).double()[places] if classes else torch.ones_like(y)
        values = weights if classes else y
        mean = weights @ x.double() / weights.sum()
        centred = x - mean.float()
        rooted = centred * weights.sqrt().float()[:, None]
        cross = torch.zeros(classes or 1, x.shape[1]).index_add_(0, places, centred * values.float()[:, None])
        totals = values.new_zeros(classes or 1).index_add_(0, places, values)
        return cls(torch.tensor(len(x)), weights.sum(), mean, outer_products(rooted), totals, cross)

    @classmethod
    def empty(cls, width: int, classes: int) -> "HeadSums":
        zeros, columns = functools.partial(torch.zeros, dtype=torch.float64), classes or 1
        scatter, cross = torch.zeros(width, width), torch.zeros(columns, width)
        return cls(torch.tensor(0), zeros(()), zeros(width), scatter, zeros(columns), cross)

    @classmethod
    def pooled(cls, parts: Sequence["HeadSums"]) -> "HeadSums":
        weights, means, totals = (
            torch.stack([getattr(part, name) for part in parts]) for name in ("weight", "mean", "totals")
        )
        mean = weights @ means / weights.sum()
        gaps = (means - mean).float()
        scatter, cross = (gaps.T * weights.float()) @ gaps, totals.float().T @ gaps
        for part in parts:
            scatter += part.scatter
            cross += part.cross
        count = torch.stack([part.count for part in parts]).sum()
        return cls(count, weights.sum(), mean, scatter, totals.sum(0), cross)


def feature_scale(variance: np.ndarray, standardise: bool = True) -> np.ndarray:
    """What features are divided by: each by its own spread, or else all by the same."""
    if not standardise:
        variance = np.full_like(variance, variance.mean())
    return np.sqrt(variance + VARIANCE_FLOOR * variance.mean() + 1e-12)


class HeadFitter:
    """Heads from the sums of each fold. A left-out fold's labels affect neither a head nor its penalty."""

    def __init__(
        self, target: Target, folds: Mapping[int, HeadSums], features: str = EMBEDDING, standardise: bool = True
    ) -> None:
        self._target, self._features, self.folds = target, features, tuple(sorted(folds))
        whole = HeadSums.pooled(list(folds.values()))
        self._centre, self._count = whole.mean, int(whole.count)
        variance = (whole.scatter.diagonal() / whole.weight).numpy()
        self._scale = torch.from_numpy(1 / feature_scale(variance, standardise)).float()
        self._basis: Tensor | None = None
        if 2 * self._count < len(self._scale):  # few samples span few directions, and the weights lie among those
            mix = torch.randn(len(self._scale), self._count, generator=torch.Generator().manual_seed(0))
            self._basis = torch.linalg.qr(self._scale[:, None] * (whole.scatter @ (self._scale[:, None] * mix))).Q
        self._sums = {fold: self._standardised(sums) for fold, sums in folds.items()}

    def head(self, without: Collection[int] = (), penalty: float | None = None) -> Head:
        """Fitted on all the folds but some. An infinite penalty gives the nearest class mean."""
        sums = self._pooled(without)
        penalty = self.penalty(without) if penalty is None else penalty
        if not self._target.classes:
            weight = _solve(sums.scatter.double() / sums.weight, penalty, sums.cross.double() / sums.weight)
            bias = sums.totals / sums.weight - weight @ sums.mean
        else:
            known = sums.totals > 0
            weight = gaps = sums.cross / sums.totals.where(known, 1)[:, None]
            if math.isfinite(penalty):
                within = sums.scatter.double().addmm_(gaps.T * sums.totals, gaps, alpha=-1).div_(sums.weight)
                weight = (1 + penalty) * _solve(within, penalty, gaps)  # scores keep their size at any penalty
            bias = (-(weight * (sums.mean + gaps / 2)).sum(1)).where(known, NEVER)
        weight = (weight if self._basis is None else weight @ self._basis.double().T) * self._scale
        bias = bias - weight @ self._centre
        return Head(self._target.name, self._target.classes, weight.numpy(), bias.numpy(), self._features)

    def penalty(self, without: Collection[int] = ()) -> float:
        """The one with the least squared error in the other folds. With under three, one that suits the sizes."""
        left_out = set(without).intersection(self.folds)
        errors = [each for (fold, also), each in self._errors.items() if fold not in left_out and left_out <= {also}]
        if not errors:
            return max(PENALTIES[-1], min(PENALTIES[0], len(self._scale) / self._count / 3))
        return PENALTIES[int(np.sum(errors, 0).argmin())]

    @functools.cached_property
    def _errors(self) -> dict[tuple[int, int], np.ndarray]:
        """By (fold, another fold) and penalty: the first's error under a ridge regression that had neither."""
        found: dict[tuple[int, int], np.ndarray] = {}
        for pair in zip(self.folds, (*self.folds[1:], self.folds[0]), strict=True) if len(self.folds) > 2 else ():
            sums, errors = self._pooled(pair), np.full((len(PENALTIES), 2), np.inf)
            columns = sums.totals.argsort(descending=True, stable=True)[:MAX_TUNED_CLASSES]
            variances, intercept = sums.scatter.diagonal().clone(), sums.totals[columns] / sums.weight
            for place, penalty in enumerate(PENALTIES):
                sums.scatter.diagonal().copy_(variances + penalty * sums.weight)
                if (weight := _cholesky_solve(sums.scatter, sums.cross[columns].T)) is None:
                    break
                errors[place] = [_error(self._sums[fold], columns, weight, sums.mean, intercept) for fold in pair]
                if place and (errors[place] > errors[place - 1]).all():
                    break
            found[pair], found[pair[::-1]] = errors.T
        return found

    def _pooled(self, without: Collection[int]) -> HeadSums:
        return HeadSums.pooled([sums for fold, sums in self._sums.items() if fold not in without])

    def _standardised(self, sums: HeadSums) -> HeadSums:
        scale, basis = self._scale, self._basis
        mean, cross = (sums.mean - self._centre) * scale, sums.cross * scale
        if basis is None:
            return replace(sums, mean=mean, scatter=(sums.scatter * scale).mul_(scale[:, None]), cross=cross)
        scaled = scale[:, None] * basis
        return replace(sums, mean=mean @ basis.double(), scatter=scaled.T @ sums.scatter @ scaled, cross=cross @ basis)


def _solve(covariance: Tensor, penalty: float, rows: Tensor) -> Tensor:
    covariance.diagonal().add_(penalty)
    solved = _cholesky_solve(covariance, rows.T)  # rounding can leave a covariance a little indefinite
    return (torch.linalg.solve(covariance, rows.T) if solved is None else solved).T


def _cholesky_solve(matrix: Tensor, columns: Tensor) -> Tensor | None:
    """None unless the matrix is positive definite. LAPACK's one call is twice as fast as torch's two."""
    (solve,) = linalg.get_lapack_funcs(["posv"], [matrix.numpy()])
    _, solved, failed = solve(matrix.numpy().T, columns.numpy(), lower=True)
    return None if failed else torch.from_numpy(solved)


def _error(sums: HeadSums, columns: Tensor, weight: Tensor, mean: Tensor, intercept: Tensor) -> float:
    """Σ w ‖(x − mean) @ weight + intercept − y‖², but for Σ w ‖y‖², which no head changes."""
    offset = (sums.mean - mean) @ weight.double() + intercept
    spread = (weight * (sums.scatter @ weight - 2 * sums.cross[columns].T)).double().sum()
    return float(spread + offset @ (sums.weight * offset - 2 * sums.totals[columns]))
