"""SIGReg (Balestriero and LeCun, LeJEPA, 2025): how far a batch is from an isotropic Gaussian."""

import torch
from torch import Generator, Tensor
from torch.nn import functional

KNOTS = 17
LAST_KNOT = 3.0


def sigreg(projections: Tensor, directions: int, generator: Generator) -> Tensor:
    """The Epps–Pulley statistic of [..., B, D] along fresh random unit directions, averaged.

    B · 2∫₀³ |φ̂(t) − exp(−t²/2)|² · exp(−t²/2) dt by the trapezoid rule, φ̂ being the empirical characteristic function.
    """
    device = projections.device
    unit = functional.normalize(torch.randn(projections.shape[-1], directions, generator=generator), dim=0)
    knots = torch.linspace(0, LAST_KNOT, KNOTS, device=device)
    gaussian = torch.exp(-knots.square() / 2)
    with torch.autocast(device.type, enabled=False):
        angles = (projections.float() @ unit.to(device))[..., None] * knots
        gap = (angles.cos().mean(-3) - gaussian).square() + angles.sin().mean(-3).square()
        return 2 * projections.shape[-2] * torch.trapezoid(gap * gaussian, knots).mean()
