"""Schedules that run at the wrong pace. Only the rate that was really in force is looked at."""

from collections.abc import Iterator

import numpy as np

from jepaflow.configs.schema import Config
from jepaflow.configs.training import TrainConfig
from jepaflow.tasks.faults.finding import DIVERGED, FLAT_LOSS, Changes, Finding, Fix, Rule
from jepaflow.tasks.faults.history import MIN_STEPS, STALLED, History, fall
from jepaflow.tasks.faults.rules.learning_rate import never_moved, sudden_drop, warming_up

# A rate under this share of its peak has stopped training. A cosine spends 9% of a run there, and tenfold drops at a
# third and two thirds spend 33%.
NEAR_ZERO = 0.02
# So a run that is near zero for half its steps is suspect after an abrupt fall, and for two thirds after any.
IDLE_AFTER_ABRUPT, ABRUPT, IDLE = 0.5, 0.2, 2 / 3
# A scheduler that waits for a plateau waits at least this long.
PLATEAU_STEPS = 100
_PACE = "Step the scheduler as often as its length assumes: once an epoch for epochs, once a batch for steps."


def _finding(kind: str, step: int, evidence: str, fix: str = _PACE) -> Finding:
    return Finding(
        cause="scheduler_misconfigured", kind=kind, severity="warning", step=step, evidence=evidence, fix=Fix(text=fix)
    )


def scheduler_misconfigured(history: History) -> Iterator[Finding]:
    if history.length >= MIN_STEPS and np.isfinite(history.rates).all():
        found = (check(history) for check in (_never_rose, _decayed_early, _rises_again, _grows))
        yield from [finding for finding in found if finding][:1]


def _never_rose(history: History) -> Finding | None:
    base, peak = history.trace.base_lr, history.rates.max()
    held_down = base is not None and peak < NEAR_ZERO * base and not warming_up(history)
    if not never_moved(history) or not (held_down or (warming_up(history) and history.finished)):
        return None
    wanted = f" of the {base:.3g} that was set" if base else ""
    evidence = f"In {history.length} steps the schedule let the rate reach only {peak:.3g}{wanted}; the loss was flat."
    return _finding("never_warms_up", int(history.steps[0]), evidence, f"Shorten the warm-up. {_PACE}")


def _decayed_early(history: History) -> Finding | None:
    rates, steps = history.rates, history.steps
    peak = rates.max()
    if peak <= 0 or rates[-1] > NEAR_ZERO * peak or sudden_drop(history) is not None:
        return None
    high, decayed = np.flatnonzero(rates > peak / 2)[-1], np.flatnonzero(rates > NEAR_ZERO * peak)[-1] + 1
    end = steps[-1] + history.weights[-1]
    length = max(end, history.trace.planned_steps or 0)
    # Where the run's length is known, the steps that are still to come would be near zero too.
    idle, abrupt = (length - steps[decayed]) / length, steps[decayed] - steps[high] < ABRUPT * length
    if end - steps[decayed] < MIN_STEPS // 2 or idle < (IDLE_AFTER_ABRUPT if abrupt else IDLE):
        return None
    if _waited_for_a_plateau(history, high):
        return None
    return _finding(
        "decays_too_early",
        int(steps[high]),
        f"The rate fell from {peak:.3g} to under {NEAR_ZERO:.0%} of that by step {steps[decayed]} of {length}, "
        f"and is now {rates[-1]:.3g}.",
    )


def _waited_for_a_plateau(history: History, high: int) -> bool:
    step = int(history.steps[high])
    held = step >= PLATEAU_STEPS and history.rates[high // 2] == history.rates[high]
    earlier, later = history.loss_near(3 * step // 4, reach=high // 4 + 1), history.loss_near(step, reach=high // 4 + 1)
    return bool(held) and earlier - later < STALLED / 2 * abs(history.first_loss)


def _rises_again(history: History) -> Finding | None:
    """Past its length, a cosine climbs back the way it came. Warm restarts jump, and cyclic rates start low."""
    single = (history.weights == 1) & (history.weights[:MIN_STEPS] == 1).all()
    rates, steps = history.rates[single], history.steps[single]
    if not len(rates) or rates[0] < 0.9 * rates.max() or not (low := np.flatnonzero(rates < rates[0] / 10)).size:
        return None
    back = np.flatnonzero(rates[low[0] :] > 0.9 * rates[0])
    climb = np.diff(rates[low[0] : low[0] + back[0] + 1]) if back.size else np.zeros(0)
    if (climb > 0).sum() < 2 or climb.max() > 0.6 * rates[0]:
        return None
    bottom, top = (int(steps[low[0] + place]) for place in (np.argmax(climb > 0), back[0]))
    evidence = f"The rate fell from {rates[0]:.3g} to its floor by step {bottom}, and had climbed back by step {top}."
    return _finding("outran_its_length", bottom, evidence)


def _grows(history: History) -> Finding | None:
    base, rates = history.trace.base_lr, history.rates
    worse = history.fatal or fall(history.first_loss, history.last_loss) < STALLED
    if not (base and worse and warming_up(history) and rates[-1] > 100 * base):
        return None
    evidence = f"The schedule kept raising the rate, from {base:.3g} to {rates[-1]:.3g}."
    return _finding("grows", int(history.steps[np.argmax(rates > base)]), evidence, "Give it a factor under 1.")


def _remedy(finding: Finding, history: History, config: Config) -> Changes:
    return {"train.warmup": TrainConfig().warmup} if finding.kind == "never_warms_up" else {}


_EXPLAINS = {"scheduler_misconfigured": {"lr_too_low", *FLAT_LOSS}, "grows": DIVERGED | {"lr_too_high"}}
RULE = Rule(scheduler_misconfigured, _EXPLAINS, _remedy)
