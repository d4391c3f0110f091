"""Layers whose units no longer fire."""

from collections.abc import Iterator

from jepaflow.tasks.faults.finding import Finding, Fix
from jepaflow.tasks.faults.history import History
from jepaflow.tasks.faults.trace import Snapshot

MOSTLY_DEAD = 0.85


def deadest(snapshot: Snapshot) -> tuple[str, float]:
    """The first of the layers with the largest share of dead units."""
    shares = {name.removesuffix(".weight"): it.dead for name, it in snapshot.layers.items() if it.dead is not None}
    return max(shares.items(), key=lambda item: item[1], default=("", float("nan")))


def dead_units(history: History) -> Iterator[Finding]:
    if run := history.lasting(lambda shot: deadest(shot)[1] >= MOSTLY_DEAD if deadest(shot)[0] else None):
        name, share = deadest(run[-1])
        yield Finding(
            cause="dead_units",
            severity="warning",
            step=run[0].step,
            evidence=f"{share:.0%} of the units of {name} fire for no sample, and so get no gradient.",
            fix=Fix(text="Start that layer's biases at zero and standardise its input, or use LeakyReLU."),
        )
