"""Calls that the loop left out: `zero_grad` and `step`."""

import itertools
from collections.abc import Iterator

from jepaflow.tasks.faults.finding import DIVERGED, NOT_LEARNING, Finding, Fix, Rule
from jepaflow.tasks.faults.history import MIN_STEPS, History

MIN_STALE = 3
# A GradScaler throws away one gradient for each halving of its scale, which starts at 2¹⁶.
MAX_DISCARDED = 16
# Nobody accumulates gradients for longer.
MAX_ACCUMULATION = 1024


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


ZERO_GRAD = Rule(missing_zero_grad, {"missing_zero_grad": DIVERGED | {"lr_too_high"}}, through_updates=True)
STEP = Rule(missing_step, {"missing_step": NOT_LEARNING | {"never_warms_up", "ema_misconfigured", "large_gradients"}})
