"""From traces to root causes. The rules see a trace and nothing else."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from jepaflow.configs.schema import Config
from jepaflow.tasks.faults.finding import COLLAPSED, SEVERITIES, Finding, Fix, Rule, alarms
from jepaflow.tasks.faults.history import MIN_STEPS, History, listed
from jepaflow.tasks.faults.rules import (
    collapse,
    crash,
    dead_units,
    ema,
    eval_mode,
    generalisation,
    gradients,
    learning_rate,
    loop_bugs,
    non_finite,
    not_learning,
    schedule,
    wiring,
)
from jepaflow.tasks.faults.trace import Trace

CANNOT_TELL = "cannot_tell"
# The more direct a rule's evidence, the earlier it stands: among findings of one severity, this is the order.
# A key is the cause that the rule reports, or the kind of a `code_bug`.
RULES = {
    "zero_grad_in_accumulation": loop_bugs.ACCUMULATION,
    "missing_step": loop_bugs.STEP,
    "detached_graph": wiring.DETACHED,
    "parameters_not_in_optimizer": wiring.NOT_IN_OPTIMIZER,
    "missing_zero_grad": loop_bugs.ZERO_GRAD,
    "batchnorm_eval_mode": eval_mode.BATCHNORM,
    "dropout_eval_mode": eval_mode.DROPOUT,
    "clipped_before_unscale": loop_bugs.CLIPPING,
    "softmax_before_cross_entropy": not_learning.SOFTMAX,
    "data_leakage": generalisation.LEAKAGE,
    "scheduler_misconfigured": schedule.RULE,
    "lr_too_high": learning_rate.TOO_HIGH,
    "non_finite_input": non_finite.RULE,
    "crash": crash.RULE,
    "ema_misconfigured": ema.RULE,
    "dead_units": dead_units.RULE,
    "vanishing_gradients": gradients.VANISHING,
    "dimensional_collapse": collapse.DIMENSIONAL,
    "collapse": collapse.COMPLETE,
    "lr_too_low": learning_rate.TOO_LOW,
    "not_learning": not_learning.RULE,
    "overfitting": generalisation.OVERFITTING,
    "large_gradients": gradients.SYMPTOMS,
}


def diagnose(trace: Trace) -> list[Finding]:
    """The most likely cause first."""
    history = History(trace)
    findings = root_causes([finding for rule in RULES.values() for finding in rule.detect(history)])
    if not alarms(findings) and history.length < MIN_STEPS:
        evidence = f"Cannot tell: the trace has {trace.steps} steps, and most faults need {MIN_STEPS} to show."
        fix = Fix(text="Train longer.")
        findings.insert(0, Finding(cause=CANNOT_TELL, severity="info", evidence=evidence, fix=fix))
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
            # As severe as it is at most sites: one site's trouble is no reason to stop them all.
            site = sites[voters // 2]
            finding = _with_remedy(found[site], History(traces[site]), config)
            seen = f" Seen at {len(sites)} of {len(traces)} sites; the figures are {site}'s."
            where = seen if voters > 1 and finding.cause != CANNOT_TELL else ""
            findings.append(finding.model_copy(update={"evidence": finding.evidence + where}))
        else:
            finding, also = found[sites[0]], f" Also at {listed(sites[1:])}." if sites[1:] else ""
            findings.append(finding.model_copy(update={"site": sites[0], "evidence": finding.evidence + also}))
    told = bool(alarms(findings)) or any(trace.steps >= MIN_STEPS for trace in traces.values())
    findings = [finding for finding in findings if not (told and finding.cause == CANNOT_TELL)]
    return root_causes(findings)


def _names(finding: Finding) -> set[str]:
    return {finding.cause, finding.kind or finding.cause}


def _rules_of(finding: Finding) -> list[Rule]:
    return [rule for name, rule in RULES.items() if name in _names(finding)]


def _explains(cause: Finding, symptom: Finding) -> bool:
    if cause.severity == "info" or cause.site not in (None, symptom.site):
        return False
    if not any(_names(symptom) & rule.explains.get(name, set()) for rule in RULES.values() for name in _names(cause)):
        return False
    if symptom.step is None or cause.step is None:
        return True
    from_the_start = symptom.step == 0 and symptom.cause not in COLLAPSED
    return cause.step <= symptom.step and not (
        from_the_start and any(rule.through_updates for rule in _rules_of(cause))
    )


def root_causes(findings: Sequence[Finding]) -> list[Finding]:
    """The most severe first. Of two that could explain each other and began together, the first given is the cause."""
    left = dict(enumerate(findings))
    for place in range(len(findings)):
        if (cause := left.get(place)) is None:
            continue
        symptoms = [left.pop(other) for other in list(left) if other != place and _explains(cause, left[other])]
        names = [name for symptom in symptoms for name in (_symptom_name(symptom), *symptom.consequences)]
        severities = [it.severity for it in (cause, *symptoms) if it.site == cause.site]
        severity, consequences = min(severities, key=SEVERITIES.index), dict.fromkeys([*cause.consequences, *names])
        left[place] = cause.model_copy(update={"severity": severity, "consequences": tuple(consequences)})
    return sorted(left.values(), key=lambda finding: SEVERITIES.index(finding.severity))


def _symptom_name(symptom: Finding) -> str:
    names = {key: name for rule in RULES.values() for key, name in rule.as_symptom.items()}
    return names.get(symptom.kind or "") or names.get(symptom.cause, symptom.cause)


def _with_remedy(finding: Finding, history: History, config: Config) -> Finding:
    remedy = next((rule.remedy for rule in _rules_of(finding)), None)
    changes = remedy(finding, history, config) if remedy else {}
    return finding.model_copy(update={"fix": Fix(text=finding.fix.text, set=changes)})
