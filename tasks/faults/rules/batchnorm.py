"""BatchNorm that is being trained, with its statistics frozen."""

from collections.abc import Iterator

from jepaflow.tasks.faults.finding import DIVERGED, Finding, Fix, Rule
from jepaflow.tasks.faults.history import History, listed

MIN_UPDATES = 3


def batchnorm_eval_mode(history: History) -> Iterator[Finding]:
    points = [point for point in history.trace.points if point.eval_mode]
    updates = sum(point.eval_mode for point in points)
    if updates >= MIN_UPDATES:
        names = next((shot.idle_norms for shot in history.trace.snapshots if shot.idle_norms), ("A BatchNorm",))
        yield Finding(
            cause="batchnorm_eval_mode",
            severity="warning",
            step=points[0].step,
            evidence=f"{listed(names)} took {updates} updates in eval mode, with its running statistics frozen.",
            fix=Fix(text="Call model.train() after each validation. To freeze it on purpose, freeze its weights too."),
        )


EVAL_MODE = Rule(batchnorm_eval_mode, {"batchnorm_eval_mode": DIVERGED | {"lr_too_high"}}, through_updates=True)
