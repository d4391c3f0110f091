"""What a covariance's spectrum gives: measures of rank, and whitening maps."""

import math

import torch
from torch import Tensor

FLOAT32_RIDGE = 1e-4  # with less, rounding can leave a collapsed batch's covariance without a Cholesky factor


def effective_rank(values: Tensor) -> float:
    """exp of the entropy of the L1-normalised values (Roy and Vetterli, 2007); 0 if they are all zero."""
    total = values.clamp(min=0).sum()
    return 0.0 if total == 0 else float(torch.special.entr(values.clamp(min=0) / total).sum().exp())


def rankme(features: Tensor) -> float:
    """RankMe (Garrido et al., 2023) of centred features [N, D]; NaN if they are not finite."""
    if not features.isfinite().all():
        return math.nan
    centred = features.detach().cpu().double()
    centred = centred - centred.mean(0)
    gram = centred @ centred.T if len(centred) < centred.shape[1] else centred.T @ centred
    return effective_rank(torch.linalg.eigvalsh(gram).clamp(min=0).sqrt())


def participation_ratio(eigenvalues: Tensor) -> float:
    """(Σλ)² / Σλ²: the number of equal eigenvalues that would be as spread out; 0 if they are all zero."""
    power = eigenvalues.square().sum()
    return 0.0 if power == 0 else float(eigenvalues.sum().square() / power)


def power_law_slope(eigenvalues: Tensor) -> float:
    """α in λ_i ∝ i^−α, for positive eigenvalues in falling order; NaN for fewer than two.

    Least squares on log–log axes with weights 1/i, so that each decade of ranks counts the same.
    """
    if len(eigenvalues) < 2:
        return math.nan
    ranks = torch.arange(1, len(eigenvalues) + 1, dtype=torch.float64)
    covariance = torch.stack([ranks.log(), eigenvalues.double().log()]).cov(aweights=1 / ranks)
    return float(-covariance[0, 1] / covariance[0, 0])


# float32 features are rounded to 6e-8 of their size, so a variance this far below the largest is rounding alone.
ROUNDING = 1e-12


def principal_axes(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The variances [R], largest first, and the axes [D, R] of the directions in which anything varies."""
    variances, axes = torch.linalg.eigh(covariance)
    alive = variances > ROUNDING * variances[-1].clamp(min=0)
    return variances[alive].flip(0), axes[:, alive].flip(1)


def ridge_whitening(covariance: Tensor, ridge: float) -> Tensor:
    """W [D, D] with Wᵀ(Σ + δI)W = I, where δ is `ridge` times the mean variance. Finite for any finite Σ.

    The columns are the principal axes. With a triangular W, columns that all copy the first would each look white.
    """
    if not covariance.isfinite().all():
        return torch.full_like(covariance, torch.nan)
    variances, axes = torch.linalg.eigh(covariance)
    variances = variances.clamp(min=0)
    delta = max(ridge, ROUNDING) * variances.mean() if variances.any() else 1.0
    return (axes * (variances + delta).rsqrt()).flip(1)


def triangular_whitening(centred: Tensor, ridge: float) -> Tensor:
    """`ridge_whitening` for rows whose columns are nearly their principal axes already. It never waits for a GPU."""
    covariance = centred.T @ centred / len(centred)
    mean, identity = covariance.diagonal().mean(), torch.eye(len(covariance), device=centred.device)
    delta = torch.where(mean == 0, 1.0, max(ridge, FLOAT32_RIDGE) * mean)
    root = torch.linalg.cholesky_ex(covariance + delta * identity, upper=True).L
    return torch.linalg.solve_triangular(root, identity, upper=True)
