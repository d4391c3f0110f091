"""From traces to root causes. The rules see a trace and nothing else."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from jepaflow.configs.schema import Config
from jepaflow.tasks.faults.causes import root_causes
from jepaflow.tasks.faults.finding import SEVERITIES, Finding, Fix, alarms
from jepaflow.tasks.faults.history import MIN_STEPS, History, listed
from jepaflow.tasks.faults.remedies import with_remedy
from jepaflow.tasks.faults.rules.batchnorm import batchnorm_eval_mode
from jepaflow.tasks.faults.rules.collapse import collapse, dimensional_collapse
from jepaflow.tasks.faults.rules.crash import crash
from jepaflow.tasks.faults.rules.dead_units import dead_units
from jepaflow.tasks.faults.rules.ema import ema_misconfigured
from jepaflow.tasks.faults.rules.generalisation import data_leakage, overfitting
from jepaflow.tasks.faults.rules.gradients import gradient_symptoms, vanishing_gradients
from jepaflow.tasks.faults.rules.learning_rate import lr_too_high, lr_too_low
from jepaflow.tasks.faults.rules.loop_bugs import missing_step, missing_zero_grad
from jepaflow.tasks.faults.rules.non_finite import non_finite
from jepaflow.tasks.faults.rules.schedule import scheduler_misconfigured
from jepaflow.tasks.faults.rules.wiring import detached_graph, left_out_of_optimizer
from jepaflow.tasks.faults.trace import Trace

CANNOT_TELL = "cannot_tell"
# The more direct a rule's evidence, the earlier it stands: among findings of one severity, this is the order.
RULES: tuple[Callable[[History], Iterator[Finding]], ...] = (
    missing_step,
    detached_graph,
    left_out_of_optimizer,
    missing_zero_grad,
    batchnorm_eval_mode,
    data_leakage,
    scheduler_misconfigured,
    lr_too_high,
    non_finite,
    crash,
    ema_misconfigured,
    dead_units,
    vanishing_gradients,
    dimensional_collapse,
    collapse,
    lr_too_low,
    overfitting,
    gradient_symptoms,
)


def diagnose(trace: Trace) -> list[Finding]:
    """The most likely cause first."""
    history = History(trace)
    findings = root_causes([finding for rule in RULES for finding in rule(history)])
    if not alarms(findings) and history.length < MIN_STEPS:
        evidence = f"Cannot tell: the trace has {trace.steps} steps, and most faults need {MIN_STEPS} to show."
        findings.insert(
            0, Finding(cause=CANNOT_TELL, severity="info", evidence=evidence, fix=Fix(text="Train longer."))
        )
    return findings


def diagnose_run(traces: Mapping[str, Trace], config: Config) -> list[Finding]:
    """One finding for each cause. Where most sites have it, its `site` is None and its fix may change the config."""
    by_cause: dict[tuple[str, str | None, bool], dict[str, Finding]] = defaultdict(dict)
    for site, trace in traces.items():
        for finding in diagnose(trace):
            bug = finding.kind if finding.cause == "code_bug" else None
            by_cause[finding.cause, bug, finding.severity == "info"][site] = finding
    # The first site or two to be drawn do not speak for a larger federation.
    voters = max(len(traces), min(3, config.federation.site_count))
    findings = []
    for found in by_cause.values():
        sites = sorted(found, key=lambda site: SEVERITIES.index(found[site].severity))
        if 2 * len(sites) > voters:
            # As grave as it is at most sites: one site's trouble is no reason to stop them all.
            site = sites[voters // 2]
            finding = with_remedy(found[site], History(traces[site]), config)
            seen = f" Seen at {len(sites)} of {len(traces)} sites; the figures are {site}'s."
            where = seen if voters > 1 and finding.cause != CANNOT_TELL else ""
            findings.append(finding.model_copy(update={"evidence": finding.evidence + where}))
        else:
            finding, also = found[sites[0]], f" Also at {listed(sites[1:])}." if sites[1:] else ""
            findings.append(finding.model_copy(update={"site": sites[0], "evidence": finding.evidence + also}))
    told = bool(alarms(findings)) or any(trace.steps >= MIN_STEPS for trace in traces.values())
    findings = [finding for finding in findings if not (told and finding.cause == CANNOT_TELL)]
    return root_causes(findings)
