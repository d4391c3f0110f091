"""What a JEPA's features look like, and how fast its EMA target follows."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from jepaflow.models.statistics.spectrum import effective_rank
from jepaflow.tasks.faults.trace import Representation

# The rank comes from an eigendecomposition that is cubic in this.
MAX_SAMPLES = 64
# bfloat16 keeps 8 bits, so a direction under 2⁻⁸ of the strongest may be rounding alone.
ROUNDING = 2**-8


def mean_cosine(prediction: Tensor, target: Tensor) -> Tensor:
    return functional.cosine_similarity(prediction.detach().float(), target.detach().float(), dim=-1).mean()


def _centred(batch: Tensor) -> tuple[Tensor, float, float]:
    """[B, ...] → the centred rows, their variance and their spread."""
    rows = batch.detach()[:MAX_SAMPLES].cpu().double()
    rows = rows.reshape(len(rows), -1)
    centred = rows - rows.mean(0)
    variance, power = float(centred.square().mean()), float(rows.square().mean())
    return centred, variance, math.sqrt(variance / power) if power else 0.0


def describe(features: Tensor, prediction: Tensor | None, target: Tensor | None) -> Representation | None:
    """None for features that are not finite, or too few to have a spread."""
    centred, variance, spread = _centred(features)
    if len(centred) < 2 or not math.isfinite(variance):
        return None
    strengths = torch.linalg.eigvalsh(centred @ centred.T).clamp(min=0).sqrt()
    _, target_variance, target_spread = (None, None, None) if target is None else _centred(target)
    return Representation(
        variance=variance,
        spread=spread,
        effective_rank=effective_rank(strengths),
        used_rank=int((strengths > ROUNDING * strengths[-1]).sum()),
        full_rank=min(len(centred) - 1, centred.shape[1]),
        target_spread=target_spread,
        target_variance=target_variance,
        cosine=None if prediction is None or target is None else float(mean_cosine(prediction, target)),
    )


class EmaProbe:
    """Made before a step. One matrix stands for the target, and the nearest of its shape for the online network."""

    def __init__(self, followers: Iterable[Tensor], parameters: Iterable[Tensor]) -> None:
        self._target = max(followers, key=Tensor.numel)
        self._before = self._target.detach().clone()
        candidates = [
            p for p in parameters if p.requires_grad and p.shape == self._target.shape and p is not self._target
        ]
        self._online = min(candidates, key=self._distance, default=None)

    def _distance(self, tensor: Tensor) -> float:
        return float(torch.dist(tensor.detach(), self._before))

    def rate(self) -> float | None:
        """1 − momentum, as it really was; None while the target has no gap to close."""
        gap = 0.0 if self._online is None else self._distance(self._online)
        # Over a smaller gap, the target's move of a thousandth of it is lost to float32's rounding.
        return self._distance(self._target) / gap if gap > 1e-3 * float(self._before.norm()) else None
