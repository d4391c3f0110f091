"""Muon (Jordan et al., 2024): Nesterov momentum, orthogonalised, for a layer's matrix or kernel; AdamW for the rest.

torch.optim.Muon does not fit: it refuses convolution kernels, and multiplies in bfloat16, which most CPUs emulate.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from jepaflow.configs.training import TrainConfig
from jepaflow.tasks.training.optimizers.base import Optimizer, decay_groups

# Five rounds of s ← as + bs³ + cs⁵ take any singular value above 0.002 to between 0.68 and 1.21.
A, B, C, ROUNDS = 3.4445, -4.7750, 2.0315, 5
# The root mean square of a typical AdamW update (Liu et al., 2025). Matching it lets `lr` and the decay carry over.
ADAMW_RMS = 0.2
# Beyond this ratio of its sides, a matrix's rounds take fewer multiplications on its Gram matrix.
MAX_ASPECT_RATIO = 1.5


def orthogonalise(matrix: Tensor) -> Tensor:
    """Roughly UVᵀ for matrix = USVᵀ, by the Newton-Schulz iteration X ← (a + bG + cG²)X, where G = XXᵀ."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    x = matrix / matrix.norm().clamp(min=torch.finfo(matrix.dtype).tiny)
    if x.shape[1] <= MAX_ASPECT_RATIO * x.shape[0]:
        for _ in range(ROUNDS):
            x = _factor(x @ x.T) @ x
        return x
    gram = x @ x.T
    product = factor = _factor(gram)
    for _ in range(ROUNDS - 1):
        gram = factor @ gram @ factor
        factor = _factor(gram)
        product = factor @ product
    return product @ x


def _factor(gram: Tensor) -> Tensor:
    factor = torch.addmm(gram, gram, gram, beta=B, alpha=C)
    factor.diagonal().add_(A)
    return factor


class Muon(torch.optim.Optimizer):
    """W ← (1 − lr · decay) W − lr · 0.2 √max(rows, columns) · orthogonalise(momentum). A kernel's rows are its filters.

    It takes `others` in, groups and state, so that schedules and recorders see one optimizer.
    """

    def __init__(self, matrices: list[Tensor], others: torch.optim.Optimizer, **settings: float) -> None:
        super().__init__([{"params": matrices}], settings)
        self.param_groups += others.param_groups
        self.state, self._others = others.state, others

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if "momentum" not in self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - group["momentum"])
            update = orthogonalise(weight.grad.lerp(momentum, group["momentum"]).flatten(1))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * ADAMW_RMS * math.sqrt(max(update.shape)))
        return self._others.step()


def muon(model: nn.Module, config: TrainConfig) -> Optimizer:
    matrices: dict[Tensor, None] = {
        weight: None
        for layer in model.modules()
        if not isinstance(layer, nn.Embedding)
        for name, weight in layer.named_parameters(recurse=False)
        if weight.requires_grad and weight.ndim > 1 and "weight" in name
    }
    rest = decay_groups((parameter for parameter in model.parameters() if parameter not in matrices), config)
    others = torch.optim.AdamW(rest, config.lr, (0.9, config.beta2), fused=True)
    momentum = 0.95 if config.momentum is None else config.momentum
    inner = Muon(list(matrices), others, lr=config.lr, weight_decay=config.weight_decay, momentum=momentum)
    return Optimizer(model, inner, config.clip)
