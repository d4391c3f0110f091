"""A target network that follows an online one."""

import copy
from typing import TypeVar

import torch
from torch import nn

from jepaflow.configs.model import ModelConfig

Network = TypeVar("Network", bound=nn.Module)


def target_of(online: Network) -> Network:
    return copy.deepcopy(online).requires_grad_(False)


def ema_momentum(config: ModelConfig, step: int, total_steps: int) -> float:
    """Rises in a line over the first `ema_ramp` of the run, then stays.

    In a run κ times shorter than `ema_steps` it is raised to the power κ, so that the target moves as far in all.
    """
    first, last = config.ema
    momentum = first + (last - first) * min(1.0, step / (config.ema_ramp * total_steps))
    return momentum ** max(1.0, (config.ema_steps or 0) / total_steps)


@torch.no_grad()
def follow(target: nn.Module, online: nn.Module, momentum: float) -> None:
    """target ← momentum · target + (1 − momentum) · online"""
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), 1 - momentum)
