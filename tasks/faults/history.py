"""A trace, read the way the rules ask about it."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jepaflow.tasks.faults.trace import Backward, Break, Layer, Snapshot, Trace

# Under this many steps only mechanical faults can be told; a slow start looks like any other.
MIN_STEPS = 40
# A loss that fell by less than this share of where it began has stalled.
STALLED = 0.1
# No untrained model's loss is this sensitive to its outputs: a regression reaches it by explaining two thirds of the
# targets' variance.
FITTED = 2.5
# Soft labels keep a fitted model's loss high. But its outputs differ by over a logit, and by more than the loss; an
# untrained model's do so only if swapping them would help it.
WIDE_LOGITS, MISALIGNED = 1.0, -0.2
# Gradient norms outside these are worth a look. They depend on the model's scale, so they prove nothing.
SMALL_GRADIENT, LARGE_GRADIENT = 1e-6, 10.0


class History:
    """The steps and snapshots from before the loss stopped being finite for good."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        ended_broken = bool(trace.breaks and trace.points and trace.points[-1].non_finite)
        self.fatal: Break | None = trace.breaks[-1] if ended_broken else None
        last = self.fatal.step if self.fatal else math.inf
        self.points = [point for point in trace.points if point.step < last and math.isfinite(point.loss)]
        self.snapshots = [snapshot for snapshot in trace.snapshots if snapshot.step < last]
        self.steps = np.array([point.step for point in self.points], dtype=int)
        self.weights = np.array([point.steps for point in self.points], dtype=int)
        self.losses = np.array([point.loss for point in self.points])
        self.rates = np.array([point.lr for point in self.points])
        self.length = int(self.weights.sum())

    @property
    def finished(self) -> bool:
        planned = self.trace.planned_steps
        return bool(self.points) and planned is not None and self.steps[-1] + self.weights[-1] >= planned

    @cached_property
    def first_loss(self) -> float:
        return median(self.losses[:5])

    @cached_property
    def last_loss(self) -> float:
        return median(self.losses[-max(3, min(50, len(self.losses) // 8)) :])

    @cached_property
    def fits_already(self) -> bool:
        """The model fitted its data from the start, so its loss has no need to fall. Only `watch` measures this."""
        first = self.backwards(0)[:5]
        wide = median(it.difference for it in first) > max(WIDE_LOGITS, self.first_loss)
        aligned = median(it.alignment for it in self.backwards(0)) > MISALIGNED
        return median(it.sensitivity for it in first) > FITTED or (wide and aligned)

    def backwards(self, since: float) -> list[Backward]:
        """Those from that step on in which the outputs were seen."""
        return [
            it.backward for it in self.snapshots if it.step >= since and it.backward and it.backward.difference >= 0
        ]

    @property
    def stalled(self) -> bool:
        """By quarters of the run, which noise moves little; and by its ends, which see a fall in the first steps."""
        if self.length < MIN_STEPS or self.fits_already:
            return False
        quarter = max(1, len(self.losses) // 4)
        early, late = self.losses[:quarter], self.losses[-quarter:]
        # Two standard errors of the difference of two medians, from the typical change between steps.
        noise = 4 * median(np.abs(np.diff(self.losses))) / math.sqrt(quarter)
        by_quarters = fall(median(early), median(late) + noise)
        return by_quarters < STALLED and fall(self.first_loss, self.last_loss + noise) < 3 * STALLED

    def loss_near(self, step: int, reach: int = 10) -> float:
        """The loss's level over the points that lead up to this step."""
        end = max(1, int(np.searchsorted(self.steps, step, side="right")))
        return median(self.losses[max(0, end - reach) : end])

    def lasting(self, holds: Callable[[Snapshot], bool | None], min_count: int = 2) -> list[Snapshot]:
        """The unbroken run of snapshots, up to the last, of which this holds. None passes over a snapshot."""
        run: list[Snapshot] = []
        for snapshot in reversed(self.snapshots):
            verdict = holds(snapshot)
            if verdict is not None and not verdict:
                break
            if verdict:
                run.append(snapshot)
        return run[::-1] if len(run) >= min_count else []


def median(values: Iterable[float | None]) -> float:
    """The lower median of what was measured; NaN, of which no comparison holds, if nothing was."""
    known = sorted(value for value in values if value is not None and not math.isnan(value))
    return float(known[(len(known) - 1) // 2]) if known else math.nan


def fall(before: float, after: float) -> float:
    return (before - after) / abs(before) if before else math.copysign(math.inf, -after) if after else 0.0


def learning_matrices(snapshot: Snapshot) -> dict[str, Layer]:
    """The weight matrices that have a gradient and an optimizer, in the order in which they ran."""
    found = {
        name: layer
        for name, layer in snapshot.layers.items()
        if layer.trainable and layer.optimised and layer.grad_norm is not None and layer.norm > 0
    }
    matrices = {name: layer for name, layer in found.items() if layer.matrix} or found
    if any(layer.order is not None for layer in matrices.values()):
        ran = {name: layer for name, layer in matrices.items() if layer.order is not None}
        return dict(sorted(ran.items(), key=lambda item: item[1].order or 0))
    return matrices


def update_ratio(snapshot: Snapshot) -> float:
    """The update-to-weight ratio ‖Δw‖ / ‖w‖ of the median weight matrix, over one step."""
    ratios = (layer.update_ratio for layer in learning_matrices(snapshot).values())
    return median(ratios) if snapshot.updates else math.nan


def listed(names: Iterable[str]) -> str:
    first, *others = names
    return f"{first} and {len(others)} more" if others else first


class GradientSummary(NamedTuple):
    mean: float
    max: float
    flag: str | None


def gradient_summary(trace: Trace) -> dict[str, GradientSummary]:
    """Each layer's gradient norm over the snapshots, flagged `large` or `small` as a symptom."""
    norms: dict[str, list[float]] = {}
    for snapshot in trace.snapshots:
        for name, layer in snapshot.layers.items():
            if layer.grad_norm is not None and not math.isnan(layer.grad_norm):
                norms.setdefault(name, []).append(layer.grad_norm)
    summaries = {}
    for name, values in norms.items():
        mean, largest = sum(values) / len(values), max(values)
        flag = "large" if largest > LARGE_GRADIENT else "small" if mean < SMALL_GRADIENT else None
        summaries[name] = GradientSummary(mean, largest, flag)
    return summaries
