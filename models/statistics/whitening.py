"""Maps that give features the identity for a covariance."""

import torch
from torch import Tensor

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
