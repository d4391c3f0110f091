"""The label-free measures of an encoder: the moments that a site sends, and the spectra and CKA that follow."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import Field
from scipy import linalg
from torch import Tensor
from torch.nn import functional

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.models.objectives.base import Objective
from jepaflow.models.seeding import seed_for
from jepaflow.models.statistics.moments import Moments, outer_products
from jepaflow.models.statistics.spectrum import (
    ROUNDING,
    effective_rank,
    participation_ratio,
    power_law_slope,
    principal_axes,
)
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.pool import embedded

# Enough rows that their outer products cost more than merging them does.
CHUNK = 256
# With as many directions as samples, any two views correlate perfectly. At this ratio unrelated ones stay under 0.6.
SAMPLES_PER_DIRECTION = 5
# Added to Σw, as a share of the views' whole covariance, for directions in which the views do not differ.
LIDAR_RIDGE = 1e-4
# The table of pairs keeps a covariance for each of its sites. The mean over all pairs keeps one in all.
MAX_SITES_IN_TABLE = 16


@dataclass(frozen=True)
class FeatureMoments:
    """Of the clean samples' embeddings; of each sample's centre, the mean of its views; of the views about it."""

    clean: Moments
    centres: Moments
    within: Moments

    @classmethod
    def of(cls, clean: Tensor, views: Tensor) -> "FeatureMoments":
        """From embeddings [N, D] and those of the same samples' views, [V, N, D]."""
        views = views.cpu().double()
        count, samples, width = views.shape
        # V views differ from their centre in V − 1 ways, which Helmert's contrasts give with the same scatter.
        contrasts = (torch.from_numpy(linalg.helmert(count)) @ views.flatten(1)).view(-1, width)
        within = Moments(count * samples, views.new_zeros(width), outer_products(contrasts))
        return cls(Moments.of(clean), Moments.of(views.mean(0)), within)

    @classmethod
    def empty(cls, width: int) -> "FeatureMoments":
        return cls(Moments.empty(width), Moments.empty(width), Moments.empty(width))

    def __add__(self, other: "FeatureMoments") -> "FeatureMoments":
        return FeatureMoments(self.clean + other.clean, self.centres + other.centres, self.within + other.within)

    def tensors(self) -> dict[str, Tensor]:
        return self.clean.tensors("clean") | self.centres.tensors("centres") | self.within.tensors("within")

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "FeatureMoments":
        return cls(*(Moments.from_tensors(tensors, name) for name in ("clean", "centres", "within")))


@torch.no_grad()
def spectral_sums(
    objective: Objective, samples: Samples, config: Config, rows: np.ndarray | None = None
) -> dict[str, Tensor]:
    """The same rows get the same views on every call, so that rounds and models differ by their weights alone."""
    embedder = objective.embedder()
    device = next(objective.parameters()).device
    width = min(embedder.features, config.spectral.max_features)
    total = FeatureMoments.empty(width)
    for batch in samples.batches(CHUNK, rows):
        generator = torch.Generator().manual_seed(seed_for(config.seed, "spectral views", int(batch.ids[0])))
        batch = batch.to(device)
        views = torch.stack([embedded(embedder, view) for view in objective.views(batch, generator)])
        total += FeatureMoments.of(count_sketch(embedded(embedder, batch.x), width), count_sketch(views, width))
    return total.tensors()


def count_sketch(features: Tensor, width: int) -> Tensor:
    """[…, D] → […, min(D, width)]: a count sketch with even buckets. Inner products are kept in expectation."""
    if features.shape[-1] <= width:
        return features
    order, signs = (part.to(features.device) for part in _shuffle(features.shape[-1]))
    mixed = functional.pad((features * signs).index_select(-1, order), (0, -len(order) % width))
    return mixed.unflatten(-1, (-1, width)).sum(-2)


@functools.cache
def _shuffle(features: int) -> tuple[Tensor, Tensor]:
    """Not from the run's seed: every site, round and model gets the same sketch."""
    generator = torch.Generator().manual_seed(0)
    return torch.randperm(features, generator=generator), torch.randint(2, (features,), generator=generator) * 2.0 - 1


class SpectralMeasures(Value):
    """All but `spread` are of centred features. A measure is NaN where there are no finite features to take it from."""

    samples: int = 0
    features: int = 0
    rankme: float = math.nan
    spread: float = math.nan
    lidar: float = math.nan
    alpha: float = math.nan
    participation_ratio: float = math.nan
    view_correlation: float = math.nan
    site_cka: float = math.nan
    spectrum: tuple[float, ...] = ()
    canonical_correlations: tuple[float, ...] = ()
    site_cka_pairs: dict[str, dict[str, float]] = Field(default_factory=dict)

    def scalars(self) -> dict[str, float]:
        """The measures that are single numbers, less those that could not be taken."""
        return {name: value for name, value in self if isinstance(value, float) and math.isfinite(value)}


def spectral_measures(sums: Iterable[tuple[str, Mapping[str, Tensor]]]) -> SpectralMeasures:
    """From each site's name and `spectral_sums`, read one site at a time."""
    pooled, alignment = None, SiteAlignment()
    for site, tensors in sums:
        moments = FeatureMoments.from_tensors(tensors)
        pooled = moments if pooled is None else pooled + moments
        alignment.add(site, moments.clean)
    if pooled is None:
        return SpectralMeasures()
    samples, features = pooled.clean.count, len(pooled.clean.mean)
    if not samples or not pooled.clean.is_finite():
        return SpectralMeasures(samples=samples, features=features)
    spectrum, correlations = covariance_spectrum(pooled.clean), view_correlations(pooled)
    alive = spectrum[spectrum > 0]
    return SpectralMeasures(
        samples=samples,
        features=features,
        rankme=effective_rank(spectrum.sqrt()),
        spread=_spread(pooled.clean),
        lidar=lidar(correlations) if pooled.within.is_finite() else math.nan,
        # The lower half of a sample's spectrum falls away faster than the population's does.
        alpha=power_law_slope(alive[: max(2, len(alive) // 2)]),
        participation_ratio=participation_ratio(spectrum),
        view_correlation=float(correlations.mean()),
        site_cka=alignment.mean(),
        spectrum=tuple(spectrum.tolist()),
        canonical_correlations=tuple(correlations.tolist()),
        site_cka_pairs=alignment.table(),
    )


def covariance_spectrum(moments: Moments) -> Tensor:
    """The covariance's eigenvalues, largest first. Rounding becomes an exact 0, or its root would count in RankMe."""
    eigenvalues = torch.linalg.eigvalsh(moments.covariance()).flip(0)
    return eigenvalues.where(eigenvalues > ROUNDING * eigenvalues[0].clamp(min=0), 0)


def view_correlations(moments: FeatureMoments) -> Tensor:
    """The canonical correlations between two views of a sample, largest first.

    Views are exchangeable, so they share one covariance Σ, and their cross-covariance is Σb = Σ − Σw. The correlations
    are the eigenvalues of Σ^(−½) Σb Σ^(−½), in as many of Σ's leading directions as the samples can support.
    """
    samples, within = moments.centres.count, moments.within
    if not within.is_finite():
        return torch.empty(0)
    variances, axes = principal_axes(moments.centres.covariance() + within.covariance())
    whitening = (axes * variances.rsqrt())[:, : max(1, samples // SAMPLES_PER_DIRECTION)]
    differing = whitening.T @ within.scatter @ whitening / (within.count - samples)
    return (1 - torch.linalg.eigvalsh(differing)).clamp(0, 1)


def lidar(correlations: Tensor) -> float:
    """LiDAR (Thilak et al., 2024). As Σ = Σb + Σw, the eigenvalues of Σw^(−½) Σb Σw^(−½) are ρ/(1 − ρ)."""
    return effective_rank(correlations / (1 - correlations + LIDAR_RIDGE))


def _spread(moments: Moments) -> float:
    variance = moments.covariance().trace()
    return 0.0 if variance == 0 else float((variance / (variance + moments.mean.square().sum())).sqrt())


def cka_sums(a: np.ndarray, b: np.ndarray) -> dict[str, Tensor]:
    """For two models' embeddings, [N, Da] and [N, Db], of the same samples."""
    joint = Moments.of(torch.from_numpy(np.concatenate([a, b], 1)))
    return joint.tensors("joint") | {"first_width": torch.tensor(a.shape[1])}


def cka(sums: Iterable[Mapping[str, Tensor]]) -> float:
    """Linear CKA (Kornblith et al., 2019); NaN without samples, or if a model is constant or not finite."""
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
