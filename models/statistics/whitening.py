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

    W is triangular: column k is feature k less what the features before it explain. Unlike principal axes, such
    columns keep their order and sign from one batch or site to the next.
    """
    identity = torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
    scale = covariance.diagonal().mean()
    delta = max(ridge, ROUNDING) * scale if scale > 0 else 1.0
    factor, _ = torch.linalg.cholesky_ex(covariance + delta * identity, upper=True)
    return torch.linalg.solve_triangular(factor, identity, upper=True)
