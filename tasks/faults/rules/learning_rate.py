"""Steps too large or too small for the weights that they move. The rate itself proves nothing; ‖Δw‖ / ‖w‖ does."""

import math
from collections.abc import Iterator

import numpy as np

from jepaflow.configs.schema import Config
from jepaflow.configs.training import TrainConfig
from jepaflow.tasks.faults.finding import DIVERGED, FLAT_LOSS, Changes, Finding, Fix, Rule
from jepaflow.tasks.faults.history import MIN_STEPS, STALLED, History, fall, learning_matrices, median, update_ratio
from jepaflow.tasks.faults.rules.dead_units import MOSTLY_DEAD, worst_layer
from jepaflow.tasks.faults.trace import Snapshot

# Healthy steps move a matrix by 0.1 to 3% of its size, and Adam's first by up to 15%. One of 100% overwrites it.
LARGE_RATIO, HUGE_RATIO, OVERWRITING_RATIO = 0.1, 0.5, 1.0
# Under this update-to-weight ratio, a thousand steps in one direction would change the weights by a quarter.
TINY_RATIO = 2.5e-4
# What a first step should be. Adam's is its largest, since every weight moves by the full rate; SGD's is not.
FIRST_ADAPTIVE_RATIO, FIRST_PLAIN_RATIO = 0.04, 0.008
# A loss that rose by its own size overshot; one that rose by a hundred times that exploded.
OVERSHOT, EXPLODED = -1.0, -100.0
# A rate that changes so much in one step was set, not scheduled: step schedules divide by 10.
SUDDEN_FACTOR = 200
# The steps that a run gets to come back from one bad update.
RECOVERY = 20


def suggested_rate(history: History) -> float:
    """The peak rate that would give the first recorded weights a healthy step; NaN if they had no gradient."""
    first = next((shot for shot in history.snapshots if learning_matrices(shot)), None)
    layers = learning_matrices(first).values() if first else ()
    # The weights are measured after the step, so a step that outweighed them is divided out again.
    sizes = [(layer, layer.norm / math.hypot(1, layer.update_ratio or 0)) for layer in layers]
    if history.trace.adaptive:
        rate = FIRST_ADAPTIVE_RATIO * median(norm / math.sqrt(layer.size) for layer, norm in sizes)
    else:
        rate = FIRST_PLAIN_RATIO * median(norm / layer.grad_norm for layer, norm in sizes if layer.grad_norm)
    return rate if 0 < rate < math.inf else math.nan


def lower_rate(history: History, peak: float) -> float:
    suggested = suggested_rate(history)
    return peak / 100 if math.isnan(suggested) else min(suggested, peak / 3)


def higher_rate(history: History, peak: float) -> float:
    suggested = suggested_rate(history)
    return peak * 100 if math.isnan(suggested) else max(suggested, peak * 3)


def sudden_drop(history: History) -> int | None:
    """The step at which the rate fell at once from near its peak to a level that it then kept."""
    rates = history.rates
    falls = np.flatnonzero((rates[:-1] > SUDDEN_FACTOR * rates[1:]) & (rates[:-1] > rates.max(initial=0) / 4))
    if not len(falls):
        return None
    after = rates[falls[0] + 1 :]
    kept = len(after) >= RECOVERY and median(after) > after[0] / 10 and after.max() < rates.max() / 10
    return int(history.steps[falls[0] + 1]) if kept else None


def _diverged(history: History) -> bool:
    """The loss stopped being finite, after it had risen or the updates had grown."""
    if history.fatal is None or history.fatal.bad_inputs or not history.points:
        return False
    lately = [shot for shot in history.snapshots if shot.step >= history.fatal.step - RECOVERY]
    earlier_loss = history.loss_near(history.fatal.step - RECOVERY)
    return (
        fall(max(earlier_loss, history.losses[0]), history.losses[-3:].max()) < 3 * OVERSHOT
        or any(update_ratio(shot) >= OVERWRITING_RATIO for shot in lately)
        or history.rates[-1] > SUDDEN_FACTOR * history.rates[-4:].min() > 0
    )


def _explains_dead_units(step: int, alive_until: float) -> bool:
    """A large step in the first few is normal for Adam, and explains only units that die soon after."""
    return step - alive_until <= 2 * RECOVERY and (step >= RECOVERY or alive_until - step <= 2 * RECOVERY)


def _harm(history: History, onset: Snapshot, largest: float) -> str | None:
    """What the large steps did. A run that came back from them, and learned, was not harmed."""
    start, end = history.losses[0], history.last_loss
    before = history.loss_near(onset.step - 1, reach=2 * RECOVERY)
    peak = history.losses[history.steps >= onset.step - 1].max(initial=-math.inf)
    overshot, early = fall(max(before, start), peak) < OVERSHOT, onset.step < history.steps[0] + RECOVERY
    raised = onset.lr > 3 * median(history.rates[history.steps < onset.step - 2][-RECOVERY:])
    if overshot and largest >= OVERWRITING_RATIO and (early or raised):
        return f"the loss went from {before:.3g} up to {peak:.3g}"
    name, dead = worst_layer(history.snapshots[-1])
    alive_until = max((it.step for it in history.snapshots if worst_layer(it)[1] < MOSTLY_DEAD), default=-math.inf)
    large = [shot.step for shot in history.snapshots if update_ratio(shot) >= LARGE_RATIO]
    if dead >= MOSTLY_DEAD and any(_explains_dead_units(step, alive_until) for step in large):
        return f"{dead:.0%} of the units of {name} died"
    if history.steps[-1] - onset.step < RECOVERY:
        return None
    if early:
        lost = (overshot or largest >= HUGE_RATIO) and fall(start, end) < 0.5
    else:
        lost = fall(before, end) < OVERSHOT and fall(start, end) < 0.5
        lost |= (overshot or raised) and fall(start, end) < STALLED and fall(before, end) < -STALLED
    return f"the loss went from {before:.3g} to {end:.3g}" if lost else None


def lr_too_high(history: History) -> Iterator[Finding]:
    if not history.points:
        return
    large = [snapshot for snapshot in history.snapshots if update_ratio(snapshot) >= LARGE_RATIO]
    largest = max(map(update_ratio, large), default=0.0)
    # Adam's first step is large in a healthy run too, so the trouble may begin at a later one.
    onsets = (it for it in large if update_ratio(it) >= min(HUGE_RATIO, largest) or it.step > history.steps[0] + 1)
    onset = next(onsets, None)
    if diverged := _diverged(history):
        harm: str | None = f"the loss stopped being finite at step {history.steps[-1] + history.weights[-1]}"
    else:
        harm = _harm(history, onset, largest) if onset else None
    if not harm:
        return
    shown = next((shot for shot in large if update_ratio(shot) >= min(OVERWRITING_RATIO, largest)), None)
    cause = f"The rate was {history.rates[-1]:.3g}"
    if shown:
        moved = f"moved the typical weight matrix by {update_ratio(shown):.3g} times its own size"
        cause = f"At a rate of {shown.lr:.3g}, step {shown.step} {moved} (0.001 to 0.03 is usual)"
    exploded = largest >= OVERWRITING_RATIO and fall(history.losses[0], history.losses.max()) < EXPLODED
    yield Finding(
        cause="lr_too_high",
        severity="critical" if diverged or (exploded and history.last_loss > history.losses[0]) else "warning",
        step=onset.step if onset else int(history.steps[-1]),
        evidence=f"{cause}, and {harm}.",
        fix=Fix(text=f"Lower the learning rate to about {lower_rate(history, history.rates.max()):.1g}."),
    )


def tiny_updates(history: History) -> list[Snapshot]:
    """The last snapshots, for as far back as the steps were tiny."""
    return history.lasting(lambda shot: update_ratio(shot) < TINY_RATIO if update_ratio(shot) >= 0 else None)


def never_moved(history: History) -> bool:
    measured = sum(update_ratio(snapshot) >= 0 for snapshot in history.snapshots)
    return history.stalled and 0 < len(tiny_updates(history)) == measured


def warming_up(history: History) -> bool:
    """The rate has only risen, in more than a jump or two, and is still rising."""
    rates, changes = history.rates, np.diff(history.rates)
    return bool((changes > 0).sum() > 2 and (changes >= 0).all() and rates[-1] > 1.2 * rates[len(rates) // 2])


def lr_too_low(history: History) -> Iterator[Finding]:
    run = tiny_updates(history)
    if history.length < MIN_STEPS or not run:
        return
    ratio = median(map(update_ratio, run))
    moves = f"a step moves the typical weight matrix by {ratio:.1e} of its size (0.001 to 0.03 is usual)"
    if never_moved(history) and not warming_up(history):
        losses = f"the loss went from {history.first_loss:.3g} to {history.last_loss:.3g} in {history.length} steps"
        yield Finding(
            cause="lr_too_low",
            severity="warning",
            step=int(history.steps[0]),
            evidence=f"At rates up to {history.rates.max():.3g}, {moves}, and {losses}.",
            fix=Fix(text=f"Raise the learning rate to about {higher_rate(history, history.rates.max()):.1g}."),
        )
    elif (step := sudden_drop(history)) is not None:
        place = int(np.searchsorted(history.steps, step))
        yield Finding(
            cause="lr_too_low",
            kind="dropped",
            severity="warning",
            step=step,
            evidence=f"The rate dropped from {history.rates[place - 1]:.3g} to {history.rates[place]:.3g}; {moves}.",
            fix=Fix(text="Find what sets the rate at that step: a resumed optimizer's state, or a schedule's factor."),
        )


def _remedy(finding: Finding, history: History, config: Config) -> Changes:
    gain = history.trace.lr_gain
    if finding.kind == "dropped" or not gain > 0:
        return {}
    choose = lower_rate if finding.cause == "lr_too_high" else higher_rate
    return {"train.lr": float(f"{choose(history, gain * config.train.lr) / gain:.2g}") or TrainConfig().lr}


TOO_HIGH = Rule(
    lr_too_high, {"lr_too_high": DIVERGED}, _remedy, through_updates=True, as_symptom={"lr_too_high": "divergence"}
)
TOO_LOW = Rule(lr_too_low, {"lr_too_low": FLAT_LOSS}, _remedy, as_symptom={"lr_too_low": "stalled_loss"})
