"""From a trace to its root causes. Each rule sees the trace alone; what one cause explains is folded into it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from jepaflow.configs.schema import Config
from jepaflow.tasks.faults.finding import SEVERITIES, Finding, Fix, alarms
from jepaflow.tasks.faults.history import FEWEST_STEPS, History
from jepaflow.tasks.faults.rules.batchnorm import batchnorm_eval_mode
from jepaflow.tasks.faults.rules.collapse import collapse
from jepaflow.tasks.faults.rules.crash import crash
from jepaflow.tasks.faults.rules.dead_units import dead_units
from jepaflow.tasks.faults.rules.learning_rate import lr_too_high, lr_too_low
from jepaflow.tasks.faults.rules.loop_bugs import missing_step, missing_zero_grad
from jepaflow.tasks.faults.rules.non_finite import non_finite
from jepaflow.tasks.faults.rules.wiring import detached_graph, left_out_of_optimizer
from jepaflow.tasks.faults.trace import Trace

RULES: tuple[Callable[[History], Iterator[Finding]], ...] = (
    missing_step,
    detached_graph,
    left_out_of_optimizer,
    missing_zero_grad,
    batchnorm_eval_mode,
    lr_too_high,
    non_finite,
    crash,
    dead_units,
    collapse,
    lr_too_low,
)


def diagnose(trace: Trace) -> list[Finding]:
    """Most likely cause first."""
    history = History(trace)
    findings = [finding for rule in RULES for finding in rule(history)]
    if not alarms(findings) and history.length < FEWEST_STEPS:
        evidence = f"Cannot tell: the trace has {trace.steps} steps, and most faults need {FEWEST_STEPS} to show."
        findings.insert(0, Finding(cause="cannot_tell", severity="info", evidence=evidence, fix=Fix(text="Train on.")))
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def diagnose_run(traces: Mapping[str, Trace], config: Config) -> list[Finding]:
    """One finding for each cause. Its `site` is None where most sites have it."""
    by_cause: dict[str, list[Finding]] = defaultdict(list)
    for site, trace in traces.items():
        for finding in diagnose(trace):
            by_cause[finding.title].append(finding.model_copy(update={"site": site}))
    findings = [
        found[0].model_copy(update={"site": None}) if 2 * len(found) > len(traces) else found[0]
        for found in by_cause.values()
    ]
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
