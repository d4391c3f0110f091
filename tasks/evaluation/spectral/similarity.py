"""Linear CKA (Kornblith et al., 2019) from moments: between two models, and between sites."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from jepaflow.models.statistics.moments import Moments

# The table of pairs keeps a covariance for each of its sites. The mean over all pairs keeps one in all.
MAX_SITES_IN_TABLE = 16


def cka_sums(a: np.ndarray, b: np.ndarray) -> dict[str, Tensor]:
    """For two models' embeddings, [N, Da] and [N, Db], of the same samples."""
    joint = Moments.of(torch.from_numpy(np.concatenate([a, b], 1)))
    return joint.tensors("joint") | {"first_width": torch.tensor(a.shape[1])}


def cka(sums: Iterable[Mapping[str, Tensor]]) -> float:
    """‖Σab‖² / (‖Σaa‖·‖Σbb‖) in Frobenius norms; NaN without samples, or if a model is constant or not finite."""
    parts = iter(sums)
    if (first := next(parts, None)) is None:
        return math.nan
    rest = (Moments.from_tensors(part, "joint") for part in parts)
    scatter = functools.reduce(operator.add, rest, Moments.from_tensors(first, "joint")).scatter
    a, b = slice(int(first["first_width"])), slice(int(first["first_width"]), None)
    return float(scatter[a, b].square().sum() / (scatter[a, a].norm() * scatter[b, b].norm()))


class SiteAlignment:
    """⟨Σi, Σj⟩ / (‖Σi‖·‖Σj‖) for the covariances of sites i and j, which arrive one at a time.

    Sites share features, not samples, so this is CKA with the two exchanged: its kernels are over the features.
    It is 1 when two sites' embeddings vary along the same directions in the same proportions, and 0 when along
    orthogonal ones. A site whose embeddings do not vary, or are not finite, is left out.
    """

    def __init__(self) -> None:
        self.kept: dict[str, Tensor] = {}
        self.total = torch.zeros((), dtype=torch.float64)
        self.sites = 0

    def add(self, site: str, moments: Moments) -> None:
        norm = moments.scatter.norm()
        if not 0 < norm < math.inf:
            return
        unit = moments.scatter.flatten() / norm
        self.total, self.sites = self.total + unit, self.sites + 1
        if len(self.kept) < MAX_SITES_IN_TABLE:
            self.kept[site] = unit

    def table(self) -> dict[str, dict[str, float]]:
        return {site: {other: float(a @ b) for other, b in self.kept.items()} for site, a in self.kept.items()}

    def mean(self) -> float:
        """Over all pairs of different sites: ‖Σu‖² holds each pair twice, and a 1 for each site."""
        pairs = self.sites * (self.sites - 1)
        return (float(self.total.square().sum()) - self.sites) / pairs if pairs else math.nan
