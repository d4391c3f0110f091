"""Self-training: a head that has few labels is fitted again to the unlabelled samples, as it classifies them itself.

It needs only sums over those samples, so they can stay at their sites.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from jepaflow.models.statistics.moments import Moments, outer_products
from jepaflow.tasks.data.prepared import SiteData
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.cell_size import whole_cells
from jepaflow.tasks.evaluation.head import NEVER, Head, HeadSums, feature_scale
from jepaflow.tasks.evaluation.head_sums import Features, Part, feature_sets
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, EvaluationRequest, Sums
from jepaflow.tasks.federation.update import Tensors
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.sharding.tensors import strip_prefix

# Enough to place a class's mean well, so the cost does not grow with the data.
MAX_UNLABELLED = 2048
# The head is fitted in so many principal directions.
DIRECTIONS = 128
# These three were chosen on the pools of EuroSAT and the blood cells. Without the labels' share, a class's mean drifts.
ITERATIONS, PENALTY, LABELS_SHARE = 3, 3.0, 0.3
POWER_ITERATIONS = 3


@dataclass(frozen=True)
class Spread:
    """Of some samples in so many `clusters`. `times` multiplies their covariance by a matrix [D, N]."""

    samples: int
    clusters: int
    centre: Tensor
    variance: Tensor
    times: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, moments: Moments, clusters: int) -> "Spread":
        covariance = moments.covariance().float()
        return cls(moments.count, clusters, moments.mean, covariance.diagonal(), covariance.matmul)


@dataclass(frozen=True)
class Clusters:
    """The `means` [M, D] and `sizes` [M] of small sets of similar samples. A set is classified as one, so that no two
    sums differ by less."""

    means: Tensor
    sizes: Tensor

    @classmethod
    def of(cls, features: np.ndarray, fewest: int = 1) -> "Clusters":
        """A set is split along its principal direction, for as long as both parts keep `fewest` samples."""
        x = torch.from_numpy(features).float()
        if fewest == 1 or not len(x):
            return cls(x, torch.ones(len(x)))
        whole, waiting = [], [x]
        while waiting:
            if len(part := waiting.pop()) < 2 * fewest:
                whole.append(part)
                continue
            centred = part - part.mean(0)
            along = (centred @ _leading_directions(_gram(centred), x.shape[1], 1))[:, 0]
            cut = int((along < 0).sum().clamp(fewest, len(part) - fewest))
            waiting += part[along.argsort(stable=True)].tensor_split([cut])
        return cls(torch.stack([part.mean(0) for part in whole]), torch.tensor([float(len(part)) for part in whole]))

    def spread(self) -> Spread:
        """Without the covariance itself, which is large."""
        centre, rows = self._centred()
        rows = rows.float() / math.sqrt(max(1, self._samples))
        return Spread(self._samples, len(rows), centre, rows.square().sum(0), _gram(rows))

    def moments(self) -> Moments:
        centre, rows = self._centred()
        return Moments(self._samples, centre, outer_products(rows))

    def class_sums(self, places: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """The samples [K] and the sum of their features [K, D], if each cluster is in the class at its place."""
        sizes = self.sizes.double().new_zeros(classes).index_add_(0, places, self.sizes.double())
        return sizes, sizes.new_zeros(classes, self.means.shape[1]).index_add_(0, places, self._sums)

    @functools.cached_property
    def _sums(self) -> Tensor:
        return self.sizes[:, None] * self.means.double()

    @property
    def _samples(self) -> int:
        return int(self.sizes.sum())

    def _centred(self) -> tuple[Tensor, Tensor]:
        centre = self._sums.sum(0) / max(1, self._samples)
        return centre, self.sizes.sqrt()[:, None] * (self.means - centre)


def classified(clusters: Mapping[str, Clusters], heads: Tensors) -> Tensors:
    """For each part of `heads`, and each of its F heads: the classes' `sizes` [F, K] and `sums` [F, K, D]."""
    found: Tensors = {}
    for part in Part.all_in(heads):
        own, given = clusters[part.feature_set], strip_prefix(heads, str(part))
        places = (own.means @ given["weight"].transpose(1, 2) + given["bias"][:, None]).argmax(2)
        sizes, sums = zip(*(own.class_sums(each, given["bias"].shape[1]) for each in places), strict=True)
        found |= {f"{part}.sizes": torch.stack(sizes), f"{part}.sums": torch.stack(sums)}
    return found


class SelfTrainer:
    """Discriminant analysis on the unlabelled samples, each counted for the class that the last head gave it."""

    def __init__(self, spread: Spread, folds: Mapping[int, HeadSums], standardise: bool) -> None:
        scale = torch.from_numpy(feature_scale(spread.variance.numpy(), standardise)).float()[:, None]
        count = max(1, min(DIRECTIONS, len(scale), spread.clusters - 1))
        basis = _leading_directions(lambda each: spread.times(each / scale) / scale, len(scale), count) / scale
        self._centre, self._basis, self._covariance = spread.centre, basis, basis.T @ spread.times(basis)
        self._weights = {fold: sums.totals.float()[:, None] for fold, sums in folds.items()}
        self._sums = {
            fold: (sums.cross + self._weights[fold] * (sums.mean - self._centre).float()) @ basis
            for fold, sums in folds.items()
        }

    def refit(self, head: Head, sizes: Tensor, sums: Tensor, without: Collection[int] = ()) -> Head:
        """One iteration, from `class_sums`. `head` was fitted on all the folds but some, which this leaves out too."""
        weights, labelled = (
            torch.stack([each[fold] for fold in each if fold not in without]).sum(0)
            for each in (self._weights, self._sums)
        )
        labelled, shares = labelled / weights.where(weights > 0, 1), (sizes / sizes.sum()).float()[:, None]
        found = ((sums / sizes[:, None] - self._centre).float() @ self._basis).where(shares > 0, labelled)
        within = self._covariance - found.T @ (shares * found)
        means, known = found.lerp(labelled, LABELS_SHARE * (weights > 0)), (weights + shares)[:, 0] > 0
        weight = (1 + PENALTY) * torch.linalg.solve(within + PENALTY * torch.eye(len(within)), means.T).T
        bias = (-(weight * means).sum(1) / 2).where(known, NEVER)
        weight = (weight @ self._basis.T).double()
        return replace(head, weight=weight.numpy(), bias=(bias - weight @ self._centre).numpy())


def _gram(rows: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda columns: rows.T @ (rows @ columns)


def _leading_directions(times: Callable[[Tensor], Tensor], width: int, count: int) -> Tensor:
    """[width, count] orthonormal columns that about span a covariance's principal directions."""
    basis = torch.randn(width, count, generator=torch.Generator().manual_seed(0))
    for _ in range(POWER_ITERATIONS):
        basis = torch.linalg.qr(times(basis)).Q
    return basis


def unlabelled_clusters(
    sites: Sequence[SiteData], embed: Callable[[Pool], Features], limit: int = MAX_UNLABELLED
) -> dict[str, Clusters]:
    """By feature set. Labelled samples are left out, so these sums share none with those for the heads."""
    pool, fewest = Pool.of([Samples(site.train) for site in sites]), max(site.fewest for site in sites)
    labelled = np.concatenate([Samples(site.labelled).ids for site in sites])
    rows = np.flatnonzero(~np.isin(pool.column(lambda samples: samples.ids), labelled))
    rows = rows[: limit and whole_cells(limit, len(rows), fewest)]
    some = pool.take(rows if len(rows) else np.arange(min(1, len(pool))))  # one tells the widths
    return {name: Clusters.of(each[: len(rows)], fewest) for name, each in embed(some).items()} if len(some) else {}


# Self-training's jobs follow one another, so a worker keeps the last clusters that it made.
_last_clusters: dict[str, dict[str, Clusters]] = {}


def sum_unlabelled(request: EvaluationRequest, heartbeat: Callable[[], None]) -> Sums:
    """The clusters' moments; or, with heads as `readouts`, their sums by the class that each head gives them."""
    torch.set_num_threads(request.threads)
    sites, store = [request.site], Store(request.scratch)
    key = request.model_dump_json(include={"candidate", "site", "samples"})
    if (found := _last_clusters.get(key)) is None:
        _last_clusters.clear()
        embed = functools.partial(feature_sets, request.candidate, sites, heartbeat=heartbeat)
        found = _last_clusters[key] = unlabelled_clusters(sites, embed, request.samples)
    tensors = classified(found, store.get(request.readouts).tensors) if request.readouts else {}
    for name, clusters in () if request.readouts else found.items():
        tensors |= clusters.moments().tensors(name) | {f"{name}.clusters": torch.tensor(len(clusters.sizes))}
    return Sums(site=request.site.name, ref=store.put(tensors, SCRATCH_LAYOUT))
