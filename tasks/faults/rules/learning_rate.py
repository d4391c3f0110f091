"""Steps too large or too small for the weights that they move. The rate itself proves nothing; ‖Δw‖ / ‖w‖ does."""

import math
from collections.abc import Iterator

import numpy as np

from jepaflow.tasks.faults.finding import Finding, Fix
from jepaflow.tasks.faults.history import FEWEST_STEPS, STALLED, History, fall, learning_matrices, median, stride
from jepaflow.tasks.faults.rules.dead_units import deadest
from jepaflow.tasks.faults.trace import Snapshot

# Healthy steps move a matrix by 0.1 to 3% of its size. One that moves it by its whole size erases what it knew.
LARGE_STRIDE, ERASING_STRIDE = 0.1, 1.0
# Under this stride, a thousand steps in a straight line would change the weights by a quarter.
TINY_STRIDE = 2.5e-4
# What a first step should be. Adam's is its largest, since every weight moves by the full rate; SGD's is not.
FIRST_ADAPTIVE_STRIDE, FIRST_PLAIN_STRIDE = 0.04, 0.004
# A rate that falls so far in one step was set, not scheduled: step schedules divide by 10.
CLIFF = 200


def suited_rate(history: History) -> float:
    """The peak rate that would give the untrained model a healthy first step; NaN if it had no gradient."""
    layers = learning_matrices(history.snapshots[0]).values() if history.snapshots else ()
    if history.trace.adaptive:
        return FIRST_ADAPTIVE_STRIDE * median(layer.norm / math.sqrt(layer.size) for layer in layers)
    return FIRST_PLAIN_STRIDE * median(layer.norm / layer.grad_norm for layer in layers if layer.grad_norm)


def _advice(verb: str, rate: float) -> Fix:
    return Fix(text=f"{verb} the learning rate" + (f" to about {rate:.1g}." if math.isfinite(rate) else " tenfold."))


def _harm(history: History, onset: Snapshot) -> str | None:
    if history.fatal:
        return f"the loss stopped being finite at step {history.fatal.step}"
    before = history.loss_near(onset.step - 1) if onset.step > history.steps[0] else history.losses[0]
    before, after = min(before, history.losses[0]), history.last_loss
    if history.steps[-1] - onset.step < FEWEST_STEPS // 2:
        return f"the loss exploded from {before:.3g} to {after:.3g}" if fall(before, after) < -100 else None
    if fall(before, after) < STALLED and fall(history.losses[0], after) < 0.5:
        return f"the loss went from {before:.3g} to {after:.3g}"
    name, dead = deadest(history.snapshots[-1])
    return f"{dead:.0%} of the units of {name} died" if dead >= 0.9 else None


def lr_too_high(history: History) -> Iterator[Finding]:
    large = [snapshot for snapshot in history.snapshots if stride(snapshot) >= LARGE_STRIDE]
    if not large or not history.points:
        return
    onset, largest = large[0], max(large, key=stride)
    harm = _harm(history, onset)
    if harm or stride(largest) >= ERASING_STRIDE:
        yield Finding(
            cause="lr_too_high",
            severity="critical" if history.fatal else "warning",
            step=onset.step,
            evidence=f"At a rate of {largest.lr:.3g}, step {largest.step} moved the typical weight matrix by "
            f"{stride(largest):.3g} times its own size (0.001 to 0.03 is usual)" + (f", and {harm}." if harm else "."),
            fix=_advice("Lower", min(suited_rate(history), float(np.nanmax(history.rates)) / 3)),
        )


def lr_too_low(history: History) -> Iterator[Finding]:
    if history.length < FEWEST_STEPS:
        return
    run = history.lasting(lambda shot: stride(shot) < TINY_STRIDE if stride(shot) >= 0 else None)
    if run and run[0].step <= 8 and history.progress < STALLED:
        yield Finding(
            cause="lr_too_low",
            severity="warning",
            step=0,
            evidence=f"At rates up to {history.rates.max():.3g}, a step moves the typical weight matrix by "
            f"{max(map(stride, run)):.1e} of its size at most, and the loss went from {history.first_loss:.4g} to "
            f"{history.last_loss:.4g} in {history.length} steps.",
            fix=_advice("Raise", max(suited_rate(history), 3 * history.rates.max())),
        )
