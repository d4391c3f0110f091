"""Calls that the loop left out or misplaced: `zero_grad`, `step` and clipping."""

import itertools
import math
from collections.abc import Iterator

from jepaflow.tasks.faults.finding import DIVERGED, NOT_LEARNING, Finding, Fix, Rule
from jepaflow.tasks.faults.history import MIN_STEPS, History, median

MIN_STALE = 3
# A GradScaler throws away one gradient for each halving of its scale, which starts at 2¹⁶.
MAX_DISCARDED = 16
# Nobody accumulates gradients for longer.
MAX_ACCUMULATION = 1024
# A GradScaler's first steps lose a gradient or two as well.
MIN_LOST = 4
# Nobody clips to a norm under the first, and few gradients reach the second without a loss scaler.
MIN_CLIP, SCALED_GRADIENT = 0.009, 30
# In powers of two: how little a clipped norm changes between snapshots, and how exactly unscaling alone repeats.
STEADY, EXACT = 0.15, 1e-3


def missing_zero_grad(history: History) -> Iterator[Finding]:
    points = list(itertools.dropwhile(lambda point: not point.stale, history.trace.points))
    stale = sum(point.stale for point in points)
    if stale >= MIN_STALE:
        yield Finding(
            cause="code_bug",
            kind="missing_zero_grad",
            severity="warning",
            step=points[0].step,
            evidence=f"{stale} of the last {sum(point.updates for point in points)} updates used a gradient that still "
            "held the previous update's.",
            fix=Fix(text="Call optimizer.zero_grad() between each optimizer.step() and the next backward pass."),
        )


def missing_step(history: History) -> Iterator[Finding]:
    points = history.points
    for idle, stretch in itertools.groupby(points, key=lambda point: not point.updates):
        run = list(stretch)
        steps, discarded = sum(point.steps for point in run), sum(point.discarded for point in run)
        never = len(run) == len(points) and history.finished and steps >= MIN_STEPS // 2
        lost = discarded > MAX_DISCARDED
        if idle and (lost or never or steps > MAX_ACCUMULATION):
            thrown = f", and {discarded} gradients were cleared unused" if discarded else ""
            yield Finding(
                cause="code_bug",
                kind="missing_step",
                severity="critical" if lost and run[-1] is points[-1] else "warning",
                step=run[0].step,
                evidence=f"The optimizer did not step in {steps} steps{thrown}.",
                fix=Fix(text="Call optimizer.step() after the backward pass."),
            )
            return


def zero_grad_in_accumulation(history: History) -> Iterator[Finding]:
    lost = history.trace.loop and history.trace.loop.lost_batches
    updates = sum(point.updates for point in history.trace.points)
    if lost and lost.count >= max(MIN_LOST, updates / 2):
        yield Finding(
            cause="code_bug",
            kind="zero_grad_in_accumulation",
            severity="warning",
            step=lost.step,
            evidence=f"{lost.count} of {updates} updates used only the last of several batches. The gradients of the "
            "others were cleared before any optimizer stepped.",
            fix=Fix(text="Call optimizer.zero_grad() once for each optimizer.step(), not once for each batch."),
        )


def clipped_before_unscale(history: History) -> Iterator[Finding]:
    """The norm that the optimizer gets is then always the clipping threshold over the loss scale."""
    shots = [(shot, shot.backward.shrink) for shot in history.snapshots if shot.backward and shot.backward.shrink > 0]
    norms = [math.hypot(*(it.grad_norm or 0 for it in shot.layers.values() if it.optimised)) for shot, _ in shots]
    shrinks = [shrink for _, shrink in shots]
    before = median(norm * shrink for norm, shrink in zip(norms, shrinks, strict=True))
    if len(shots) < 3 or not (median(norms) < MIN_CLIP and before > SCALED_GRADIENT):
        return
    repeated = median(abs(math.remainder(change, 1)) for change in _doublings(shrinks)) < EXACT
    if median(_doublings(norms)) < STEADY and not repeated:
        yield Finding(
            cause="code_bug",
            kind="clipped_before_unscale",
            severity="warning",
            evidence=f"The gradient's norm is {before:.2g} after the backward pass and always {median(norms):.2g} "
            "in the update: it was clipped while it was still scaled, and then unscaled.",
            fix=Fix(text="Call scaler.unscale_(optimizer) before clipping. With Accelerate, use its clip_grad_norm_."),
        )


def _doublings(values: list[float]) -> list[float]:
    logs = [math.log2(value) for value in values if 0 < value < math.inf]
    return [abs(later - earlier) for earlier, later in itertools.pairwise(logs)]


ACCUMULATION = Rule(zero_grad_in_accumulation, {"zero_grad_in_accumulation": {"missing_step", "lr_too_low"}})
CLIPPING = Rule(clipped_before_unscale, {"clipped_before_unscale": NOT_LEARNING | {"never_warms_up"}})
ZERO_GRAD = Rule(missing_zero_grad, {"missing_zero_grad": DIVERGED | {"lr_too_high"}}, through_updates=True)
STEP = Rule(missing_step, {"missing_step": NOT_LEARNING | {"never_warms_up", "ema_misconfigured", "large_gradients"}})
