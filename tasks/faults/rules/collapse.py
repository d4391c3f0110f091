"""Features that no longer tell samples apart, or do so along a few directions only."""

from collections.abc import Iterator

from jepaflow.tasks.faults.finding import Finding, Fix
from jepaflow.tasks.faults.history import History
from jepaflow.tasks.faults.trace import Representation, Snapshot

CONSTANT = 0.01


def _spread(features: Representation) -> float:
    return min(features.spread, 1.0 if features.target_spread is None else features.target_spread)


def collapse(history: History) -> Iterator[Finding]:
    def constant(snapshot: Snapshot) -> bool | None:
        return _spread(snapshot.representation) < CONSTANT if snapshot.representation else None

    if (run := history.lasting(constant)) and (last := run[-1].representation):
        yield Finding(
            cause="collapse",
            severity="critical",
            step=run[0].step,
            evidence=f"Different samples' outputs differ by {_spread(last):.2%} of their length.",
            fix=Fix(text="Restore what keeps samples apart: the regulariser, or the stop-gradient and the EMA target."),
        )
