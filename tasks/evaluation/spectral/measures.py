"""The label-free measures of an encoder, from the sites' moments."""

import math
from collections.abc import Iterable, Mapping

import torch
from pydantic import Field
from torch import Tensor

from jepaflow.configs.section import Value
from jepaflow.models.statistics.moments import Moments
from jepaflow.models.statistics.spectrum import (
    ROUNDING,
    effective_rank,
    participation_ratio,
    power_law_slope,
    principal_axes,
)
from jepaflow.tasks.evaluation.spectral.similarity import SiteAlignment
from jepaflow.tasks.evaluation.spectral.sums import FeatureMoments

# With as many directions as samples, any two views correlate perfectly. At this ratio unrelated ones stay under 0.6.
SAMPLES_PER_DIRECTION = 5
# Added to Σw, as a share of the views' whole covariance, for directions in which the views do not differ.
LIDAR_RIDGE = 1e-4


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
