"""What the loss's gradient at a model's output says: how much the outputs matter, and which loss was applied."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jepaflow.tasks.faults.recording.activity import is_plain

# Of one output, only so many values are copied.
MAX_VALUES = 2**21
MAX_ROWS = 64
# Shares of the gradient's squared norm. Rounding in bfloat16 and label smoothing leave less than the first unexplained.
# On logits, sound losses (a temperature, the mean absolute error) come that close too, so the fit must be exact.
MAX_MISFIT, MAX_MISFIT_ON_LOGITS = 2e-3, 1e-8
# Near uniform predictions, every loss has much the same gradient. So the usual one must also fit this much worse.
MARGIN, MARGIN_ON_LOGITS = 30, 1e4
ROUNDING = 0.02  # of bfloat16, over a few operations


def batched_outputs(output: Any) -> list[Tensor]:
    """Those that a gradient can reach. None if there is a scalar among them: that module computed its own loss."""
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else [output]
    tensors = [part for part in parts if is_plain(part) and part.requires_grad]
    return tensors if all(tensor.ndim for tensor in tensors) else []


class OutputProbe:
    """Sums over the backward passes of one snapshot. Each sample's output is compared with another sample's."""

    def __init__(self) -> None:
        # To first order, what swapping them does to the loss: Σ gradient · difference, and the sum of the terms' sizes.
        self.net_change = self.gross_change = 0.0
        self.difference = math.nan
        self.softmax_twice: bool | None = None

    def follow(self, output: Tensor) -> None:
        count = min(len(output), MAX_VALUES * len(output) // max(1, output.numel()))
        if count > 1:
            values, scale = output.detach()[:count].to(torch.float32, copy=True), len(output) / count
            output.register_hook(lambda gradient: self._arrived(values, gradient, scale))

    def _arrived(self, values: Tensor, gradient: Tensor | None, scale: float) -> None:
        if gradient is None or not is_plain(gradient):
            return
        with torch.no_grad(), torch.autocast(values.device.type, enabled=False):
            gradient = gradient[: len(values)].float()
            changes = gradient * (_swapped(values) - values)
            self.net_change += scale * float(changes.sum())
            self.gross_change += scale * float(changes.abs().sum())
            if math.isnan(self.difference):
                self.difference = _difference(values, gradient)
            if self.softmax_twice is None and values.ndim > 1 and values.shape[-1] > 1:
                self.softmax_twice = softmax_twice(*(each.flatten(0, -2)[:MAX_ROWS] for each in (values, gradient)))


def _swapped(values: Tensor) -> Tensor:
    return values.roll(len(values) // 2, 0)


def _difference(outputs: Tensor, gradient: Tensor) -> float:
    """Between two samples. Probabilities are compared as logits, and embeddings relative to their size."""
    lowest, highest = outputs.aminmax()
    if lowest >= 0 and highest <= 1:
        outputs = outputs.logit(1e-4)
    elif outputs.ndim > 1 and outputs.shape[-1] > 1:
        along = gradient * outputs
        length_is_ignored = along.sum(-1).abs().sum() < ROUNDING * along.abs().sum()
        if length_is_ignored or (outputs.norm(dim=-1) - 1).abs().max() < ROUNDING:
            outputs = outputs / outputs.abs().mean()
    return float((_swapped(outputs) - outputs).abs().mean())


def softmax_twice(outputs: Tensor, gradient: Tensor) -> bool:
    """Whether the gradient is that of a cross-entropy which was given probabilities for logits. Both are [B, K].

    The outputs are those probabilities, or the logits that the loop made them from.
    """
    if not float(gradient.sum(1).abs().sum()) < ROUNDING * float(gradient.abs().sum()):
        return False  # under any softmax, each row sums to zero
    labels = gradient.argmin(1)
    truth = functional.one_hot(labels, outputs.shape[1])
    are_probabilities = bool(outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() < ROUNDING)
    probabilities = outputs if are_probabilities else outputs.softmax(1)
    twice = probabilities.softmax(1) - truth
    if not are_probabilities:
        twice = probabilities * (twice - (probabilities * twice).sum(1, keepdim=True))
    misfit = _misfit(gradient, twice, labels)
    limit, margin = (MAX_MISFIT, MARGIN) if are_probabilities else (MAX_MISFIT_ON_LOGITS, MARGIN_ON_LOGITS)
    return misfit < limit and _misfit(gradient, probabilities - truth, labels) > margin * max(
        misfit, MAX_MISFIT_ON_LOGITS
    )


def _misfit(gradient: Tensor, expected: Tensor, labels: Tensor) -> float:
    """Each class has a free scale, which covers class weights, the reduction and a loss scaler."""
    gradient, same = gradient / gradient.abs().max(), (labels[:, None] == labels).float()
    scale = same @ (gradient * expected).sum(1) / (same @ expected.square().sum(1)).clamp(min=1e-30)
    return float((gradient - scale[:, None] * expected).square().sum() / gradient.square().sum())
