"""Layers whose units no longer fire."""

from collections.abc import Iterator

from jepaflow.tasks.faults.finding import COLLAPSED, NOT_LEARNING, Finding, Fix, Rule
from jepaflow.tasks.faults.history import History
from jepaflow.tasks.faults.trace import Snapshot

# Deep ReLU networks start with up to 60% of a layer silent, and healthy ones drift to 80%. They do not jump to 75%.
MOSTLY_DEAD, SUDDENLY_DEAD, JUMP = 0.85, 0.75, 0.4


def worst_layer(snapshot: Snapshot) -> tuple[str, float]:
    """The first of the layers with the largest share of dead units."""
    shares = {name.removesuffix(".weight"): it.dead for name, it in snapshot.layers.items() if it.dead is not None}
    return max(shares.items(), key=lambda item: item[1], default=("", float("nan")))


def _dead_since(history: History, share: float) -> list[Snapshot]:
    return history.lasting(lambda shot: worst_layer(shot)[1] >= share if worst_layer(shot)[0] else None)


def dead_units(history: History) -> Iterator[Finding]:
    run = _dead_since(history, SUDDENLY_DEAD)
    before = [worst_layer(it)[1] for it in history.snapshots if run and it.step < run[0].step and worst_layer(it)[0]]
    sudden = run and worst_layer(run[0])[1] - (before[-1] if before else 0) >= JUMP
    if run := run if sudden else _dead_since(history, MOSTLY_DEAD):
        name, share = worst_layer(run[-1])
        yield Finding(
            cause="dead_units",
            severity="warning",
            step=run[0].step,
            evidence=f"{share:.0%} of the units of {name} fire for no sample, and so get no gradient.",
            fix=Fix(text="Start that layer's biases at zero and standardise its input, or use LeakyReLU."),
        )


RULE = Rule(dead_units, {"dead_units": NOT_LEARNING | COLLAPSED | {"never_warms_up"}})
