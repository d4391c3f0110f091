"""An EMA target that does not follow its online network, or is a mere copy of it."""

from collections.abc import Callable, Iterator

from jepaflow.configs.schema import Config
from jepaflow.tasks.faults.finding import COLLAPSED, NOT_LEARNING, Changes, Finding, Fix, Rule
from jepaflow.tasks.faults.history import MIN_STEPS, History, median
from jepaflow.tasks.faults.trace import Snapshot

# A target that closes half its gap in a step averages two steps: it gives no stable target.
COPYING = 0.45
# A target that closes under this share of its gap in the whole run stays the untrained network.
MIN_TOTAL_UPDATE = 0.05
# Momentum schedules end at 1, so the target rightly stops moving in the last part of a run.
FROZEN_FROM = 0.8


def ema_misconfigured(history: History) -> Iterator[Finding]:
    def lasting(holds: Callable[[float], bool]) -> list[Snapshot]:
        return history.lasting(lambda shot: None if shot.ema_rate is None else holds(shot.ema_rate))

    if history.length < MIN_STEPS:
        return
    planned = history.trace.planned_steps
    measured = sum(snapshot.ema_rate is not None for snapshot in history.snapshots)
    frozen, slow = lasting(lambda rate: rate == 0), lasting(lambda rate: rate * (planned or 1e9) < MIN_TOTAL_UPDATE)
    if run := lasting(lambda rate: rate >= COPYING):
        kind, result = "too_fast", "so it is a copy of the online network"
    elif (run := frozen) and run[0].step < FROZEN_FROM * (planned or history.length):
        kind, result = "frozen", "while the online network moves on"
    elif (run := slow) and len(slow) == measured:
        kind, result = "too_slow", f"so in {planned} steps it stays the untrained network"
    else:
        return
    rate = median(snapshot.ema_rate for snapshot in run)
    yield Finding(
        cause="ema_misconfigured",
        kind=kind,
        severity="warning",
        step=int(history.steps[0]) if len(run) == measured else run[0].step,
        evidence=f"The target closes {rate:.2g} of its gap in a step (a momentum of {1 - rate:.6g}), {result}.",
        fix=Fix(text=f"Update the target after each step, with a momentum near {suggested_momentum(history):g}."),
    )


def suggested_momentum(history: History) -> float:
    """I-JEPA's 0.996, or less where the run is too short for the target to get anywhere with that."""
    return round(min(0.996, max(0.99, 1 - 2 / (history.trace.planned_steps or history.length))), 3)


def _remedy(finding: Finding, history: History, config: Config) -> Changes:
    """Nothing, where the config's momentum is sound: then the update is not being made."""
    model, planned = config.model, history.trace.planned_steps or history.length
    first, last = (momentum ** max(1.0, (model.ema_steps or 0) / planned) for momentum in model.ema)
    too_slow = (1 - first) * planned < MIN_TOTAL_UPDATE or (last == 1 and model.ema_ramp < FROZEN_FROM)
    if not too_slow and 1 - min(first, last) < COPYING:
        return {}
    changes: Changes = {"model.ema": [suggested_momentum(history), 1.0]}
    changes |= {"model.ema_ramp": 1.0} if model.ema_ramp < 1 else {}
    return changes | ({"model.ema_steps": None} if model.ema_steps else {})


RULE = Rule(ema_misconfigured, {"ema_misconfigured": NOT_LEARNING | COLLAPSED}, _remedy)
