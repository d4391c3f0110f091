"""Telling causes from symptoms: a finding that an earlier one explains becomes its consequence."""

from collections.abc import Sequence

from jepaflow.tasks.faults.finding import SEVERITIES, Finding

_FEATURES = {"collapse", "dimensional_collapse"}
_STARVED = {"vanishing_gradients", "lr_too_low", "small_gradients"}
_NOT_FINITE = {"unstable_operation", "target", "non_finite", "non_finite_loss"}
_WRECKAGE = _FEATURES | _STARVED | _NOT_FINITE | {"dead_units", "overfitting", "large_gradients"}
# What each cause, or kind of one, can bring about.
EXPLAINS = {
    "missing_step": _STARVED | {"never_warms_up", "ema_misconfigured", "large_gradients"},
    "detached_graph": _STARVED | _FEATURES | {"ema_misconfigured"},
    "parameters_not_in_optimizer": _STARVED | {"large_gradients"},
    "missing_zero_grad": _WRECKAGE | {"lr_too_high"},
    "batchnorm_eval_mode": _WRECKAGE | {"lr_too_high"},
    "grows": _WRECKAGE | {"lr_too_high"},
    "scheduler_misconfigured": {"lr_too_low"},
    "lr_too_high": _WRECKAGE,
    "non_finite_input": {"non_finite", "large_gradients"},
    "unstable_operation": {"non_finite", "large_gradients"},
    "dead_units": _STARVED | _FEATURES | {"never_warms_up"},
    "vanishing_gradients": _STARVED | _FEATURES | {"dead_units", "never_warms_up"},
    "ema_misconfigured": _STARVED | _FEATURES,
    "dimensional_collapse": _STARVED | {"collapse"},
    "collapse": _STARVED | {"dimensional_collapse", "dead_units"},
}
# These act through the updates, so they cannot explain what was there before the first one.
THROUGH_UPDATES = {"missing_zero_grad", "batchnorm_eval_mode", "lr_too_high"}


def _names(finding: Finding) -> set[str]:
    return {finding.cause, finding.kind or finding.cause}


def _explains(cause: Finding, symptom: Finding) -> bool:
    if cause.severity == "info" or cause.site not in (None, symptom.site):
        return False
    if not any(_names(symptom) & EXPLAINS.get(name, set()) for name in _names(cause)):
        return False
    if symptom.step is None or cause.step is None:
        return True
    from_the_start = symptom.step == 0 and symptom.cause not in _FEATURES
    return cause.step <= symptom.step and not (from_the_start and _names(cause) & THROUGH_UPDATES)


def root_causes(findings: Sequence[Finding]) -> list[Finding]:
    """The gravest first. Of two that could explain each other and began together, the first given is the cause."""
    left = dict(enumerate(findings))
    for place in range(len(findings)):
        if (cause := left.get(place)) is None:
            continue
        symptoms = [left.pop(other) for other in list(left) if other != place and _explains(cause, left[other])]
        names = [name for symptom in symptoms for name in (_symptom_name(symptom), *symptom.consequences)]
        severities = [it.severity for it in (cause, *symptoms) if it.site == cause.site]
        left[place] = cause.model_copy(
            update={
                "severity": min(severities, key=SEVERITIES.index),
                "consequences": tuple(dict.fromkeys([*cause.consequences, *names])),
            }
        )
    return sorted(left.values(), key=lambda finding: SEVERITIES.index(finding.severity))


def _symptom_name(symptom: Finding) -> str:
    if symptom.kind in ("unstable_operation", "target"):
        return "non_finite_loss"
    return {"lr_too_low": "stalled_loss", "lr_too_high": "divergence"}.get(symptom.cause, symptom.cause)
