"""Training in eval mode, which freezes BatchNorm's statistics and turns dropout off."""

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


def dropout_eval_mode(history: History) -> Iterator[Finding]:
    """Where BatchNorm is affected too, that finding has the same fix."""
    loop = history.trace.loop
    if loop and loop.dropout_off and loop.dropout_off.count >= MIN_UPDATES and not any(batchnorm_eval_mode(history)):
        yield Finding(
            cause="dropout_eval_mode",
            severity="warning",
            step=loop.dropout_off.step,
            evidence=f"The model took {loop.dropout_off.count} updates in eval mode, with no dropout in "
            f"{listed(loop.idle_dropout or ['its layers'])}.",
            fix=Fix(
                text="Call model.train() before training and after each validation. To train without dropout, set its "
                "rate to 0."
            ),
        )


BATCHNORM = Rule(batchnorm_eval_mode, {"batchnorm_eval_mode": DIVERGED | {"lr_too_high"}}, through_updates=True)
DROPOUT = Rule(dropout_eval_mode, {"dropout_eval_mode": {"overfitting"}})
