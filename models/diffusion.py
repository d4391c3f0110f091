"""The forward diffusion, x_t = √ᾱ_t·x + √(1 − ᾱ_t)·ε, on samples standardised by channel."""

import functools
import math

import torch
from torch import Tensor

from jepaflow.configs.evaluation import TIMESTEPS
from jepaflow.models.embedder import Normalise

# Ho et al., 2020: β rises in equal steps between these.
LINEAR_BETAS = (1e-4, 0.02)
# Nichol and Dhariwal, 2021: the offset keeps the first β from vanishing, and the cap keeps the last from reaching 1.
COSINE_OFFSET = 0.008
LARGEST_BETA = 0.999


@functools.cache
def alpha_bars(schedule: str) -> tuple[float, ...]:
    """ᾱ_t for each timestep: DDIMScheduler's `alphas_cumprod` for `linear` and for `squaredcos_cap_v2` (`cosine`)."""
    if schedule == "linear":
        betas = torch.linspace(*LINEAR_BETAS, TIMESTEPS, dtype=torch.float64)
    else:
        times = torch.linspace(0, 1, TIMESTEPS + 1, dtype=torch.float64)
        curve = torch.cos((times + COSINE_OFFSET) / (1 + COSINE_OFFSET) * math.pi / 2).square()
        betas = (1 - curve[1:] / curve[:-1]).clamp(max=LARGEST_BETA)
    return tuple((1 - betas).cumprod(0).tolist())


def diffuse(x: Tensor, noise: Tensor, alpha_bar: float, normalise: Normalise) -> Tensor:
    """x_t for raw samples x and standard normal noise, back in the raw units that an embedder takes."""
    return normalise.undo(math.sqrt(alpha_bar) * normalise(x) + math.sqrt(1 - alpha_bar) * noise)
