"""The loss stopped being finite: from the data, or from a formula. Divergence is the learning rate's rule."""

from collections.abc import Iterator

from jepaflow.tasks.faults.finding import Finding, Fix, Rule
from jepaflow.tasks.faults.history import History

# float16 ends at 65,504, and a square of this is still far from float32's end: such outputs overflow no loss.
ORDINARY_OUTPUT = 1e4


def non_finite(history: History) -> Iterator[Finding]:
    breaks, fatal = history.trace.breaks, history.fatal
    # A bad batch after which the loss was finite again did not end the run.
    since = history.steps[-1] if fatal and history.points else 0
    if bad_batch := next((noted for noted in breaks if noted.bad_inputs and noted.step >= since), None):
        yield Finding(
            cause="non_finite_input",
            severity="critical" if fatal else "warning",
            step=bad_batch.step,
            evidence=f"The batch held {bad_batch.bad_inputs} values that are NaN or infinite, and the loss followed.",
            fix=Fix(text="Drop or fill the samples that are not finite, and look for a division by a spread of zero."),
        )
    elif fatal:
        ordinary = fatal.largest_output is not None and fatal.largest_output < ORDINARY_OUTPUT
        if ordinary:
            yield Finding(
                cause="non_finite_input",
                kind="target",
                severity="critical",
                step=fatal.step,
                evidence=f"The model's inputs were finite and its outputs at most {fatal.largest_output:.3g}, yet "
                "the loss was not finite: the fault lies in what else the loss is given, or in its formula.",
                fix=Fix(text="Look for NaN in the targets and sample weights; then for log(0) or 0/0 in the loss."),
            )
        else:
            yield Finding(
                cause="code_bug",
                kind="unstable_operation",
                severity="critical",
                step=fatal.step,
                evidence="The loss stopped being finite, on finite inputs and with no oversized update before it.",
                fix=Fix(text="Look for log, sqrt or division at 0; torch.autograd.set_detect_anomaly(True) finds it."),
            )
    elif breaks:
        yield Finding(
            cause="non_finite_loss",
            severity="info",
            step=breaks[0].step,
            evidence=f"{sum(p.non_finite for p in history.trace.points)} steps had no finite loss; later ones did.",
            fix=Fix(text="Nothing, unless it becomes frequent."),
        )


_EXPLAINS = {cause: {"non_finite", "large_gradients"} for cause in ("non_finite_input", "unstable_operation")}
RULE = Rule(non_finite, _EXPLAINS, as_symptom=dict.fromkeys(("unstable_operation", "target"), "non_finite_loss"))
