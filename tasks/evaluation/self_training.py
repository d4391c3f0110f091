"""Self-training: a head that has few labels is fitted again to the unlabelled samples, as it classifies them itself."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from jepaflow.tasks.data.prepared import SiteData
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.cell_size import whole_cells
from jepaflow.tasks.evaluation.head import NEVER, Head, HeadSums, feature_scale
from jepaflow.tasks.evaluation.head_sums import Features, feature_sets
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, EvaluationRequest, Sums
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.sharding.tensors import add_prefixes

# Enough to place a class's mean well, so the cost does not grow with the data.
MAX_UNLABELLED = 2048
# The head is fitted in so many principal directions.
DIRECTIONS = 128
# These three were chosen on the pools of EuroSAT and the blood cells. Without the labels' share, a class's mean drifts.
ITERATIONS, PENALTY, LABELS_SHARE = 3, 3.0, 0.3
POWER_ITERATIONS = 3


@dataclass(frozen=True)
class Clusters:
    """The `means` [M, D] and `sizes` [M] of small sets of similar samples. They are all that a site shows of these."""

    means: Tensor
    sizes: Tensor

    @classmethod
    def of(cls, features: np.ndarray, fewest: int = 1) -> "Clusters":
        """A set is split along its principal direction, for as long as both parts keep `fewest` samples."""
        x = torch.from_numpy(features).float()
        if fewest == 1:
            return cls(x, torch.ones(len(x)))
        whole, waiting = [], [x]
        while waiting:
            if len(part := waiting.pop()) < 2 * fewest:
                whole.append(part)
                continue
            centred = part - part.mean(0)
            along = (centred @ _leading_directions(centred, 1))[:, 0]
            cut = int((along < 0).sum().clamp(fewest, len(part) - fewest))
            waiting += part[along.argsort(stable=True)].tensor_split([cut])
        return cls(torch.stack([part.mean(0) for part in whole]), torch.tensor([float(len(part)) for part in whole]))

    @classmethod
    def joined(cls, parts: Sequence["Clusters"]) -> "Clusters":
        return cls(torch.cat([part.means for part in parts]), torch.cat([part.sizes for part in parts]))


class SelfTrainer:
    """Discriminant analysis on the clusters, each counted for the class that the last head gave it."""

    def __init__(self, clusters: Clusters, folds: Mapping[int, HeadSums], standardise: bool) -> None:
        self._means, self._shares = clusters.means, (clusters.sizes / clusters.sizes.sum())[:, None]
        self._centre = (self._shares * self._means).sum(0)
        centred = self._means - self._centre
        scale = torch.from_numpy(feature_scale((self._shares * centred**2).sum(0).numpy(), standardise)).float()
        self._basis = _leading_directions(self._shares.sqrt() * centred / scale, DIRECTIONS) / scale[:, None]
        self._x = centred @ self._basis
        self._covariance = self._x.T @ (self._shares * self._x)
        self._weights = {fold: sums.totals.float()[:, None] for fold, sums in folds.items()}
        self._sums = {
            fold: (sums.cross + self._weights[fold] * (sums.mean.float() - self._centre)) @ self._basis
            for fold, sums in folds.items()
        }

    def improved(self, head: Head, without: Collection[int] = (), taught: np.ndarray | None = None) -> Head:
        """`head` was fitted on all the folds but some, whose labels this does not use either.

        The clusters start in the classes that it gives them, or in those that another model has `taught`.
        """
        weights, sums = (
            torch.stack([each[fold] for fold in each if fold not in without]).sum(0)
            for each in (self._weights, self._sums)
        )
        labelled = sums / weights.where(weights > 0, 1)
        classes = torch.from_numpy(head.predictions(self._means.numpy()) if taught is None else taught)
        for _ in range(ITERATIONS):
            shares = torch.zeros_like(weights).index_add_(0, classes, self._shares)
            found = (torch.zeros_like(sums).index_add_(0, classes, self._shares * self._x) / shares).where(
                shares > 0, labelled
            )
            within = self._covariance - found.T @ (shares * found)
            means, known = found.lerp(labelled, LABELS_SHARE * (weights > 0)), (weights + shares)[:, 0] > 0
            weight = (1 + PENALTY) * torch.linalg.solve(within + PENALTY * torch.eye(len(within)), means.T).T
            bias = (-(weight * means).sum(1) / 2).where(known, NEVER)
            classes = (self._x @ weight.T + bias).argmax(1)
        weight = (weight @ self._basis.T).double()
        return replace(head, weight=weight.numpy(), bias=(bias - weight @ self._centre.double()).numpy())


def _leading_directions(centred: Tensor, count: int) -> Tensor:
    """[D, at most `count`] orthonormal columns that about span the principal directions."""
    basis = torch.randn(centred.shape[1], min(count, *centred.shape), generator=torch.Generator().manual_seed(0))
    for _ in range(POWER_ITERATIONS):
        basis = torch.linalg.qr(centred.T @ (centred @ basis)).Q
    return basis


def unlabelled_clusters(
    sites: Sequence[SiteData], embed: Callable[[Pool], Features], limit: int = MAX_UNLABELLED
) -> dict[str, Clusters]:
    """By feature set. Labelled samples are left out, so these sums share none with those for the heads."""
    pool, fewest = Pool.of([Samples(site.train) for site in sites]), max(site.fewest for site in sites)
    labelled = np.concatenate([Samples(site.labelled).ids for site in sites])
    rows = np.flatnonzero(~np.isin(pool.column(lambda samples: samples.ids), labelled))
    rows = rows[: whole_cells(limit, len(rows), fewest)]
    return {name: Clusters.of(each, fewest) for name, each in embed(pool.take(rows)).items()} if len(rows) else {}


def cluster_unlabelled(request: EvaluationRequest, heartbeat: Callable[[], None]) -> Sums:
    torch.set_num_threads(request.threads)
    sites = [request.site]
    found = unlabelled_clusters(
        sites, lambda pool: feature_sets(request.candidate, sites, pool, heartbeat), request.samples
    )
    tensors = add_prefixes(**{name: vars(clusters) for name, clusters in found.items()})
    return Sums(site=request.site.name, ref=Store(request.scratch).put(tensors, SCRATCH_LAYOUT))
