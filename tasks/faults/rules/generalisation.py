"""What the held-out data says: that it is no longer being learned from, or that it was never held out."""

import math
from collections.abc import Iterator

from jepaflow.configs.schema import Config
from jepaflow.tasks.faults.finding import Changes, Finding, Fix, Rule
from jepaflow.tasks.faults.history import STALLED, History, fall, median

MIN_VALIDATIONS = 4
# The held-out loss has turned when it is this share above its best, and the training loss this share below.
TURNED = 0.2
# As shares of the first loss: a held-out loss that matters, and a training loss that has nothing left to learn.
SIZEABLE, MEMORISED = 0.15, 0.02
ACCURACY_LOST = 0.05
# Even drawing with replacement reaches 63% of the samples that it could.
NARROW = 0.25
# Public benchmarks have a few natural duplicates; under this share they move no score by more than its noise.
FEW_DUPLICATES = 0.02

OVERLAPS = {
    "same_sample": "were trained on",
    "same_subject": "come from a subject that is in the training data too",
    "exact_duplicates": "have an exact copy in the training data",
    "near_duplicates": "have a near copy in the training data",
}


def _best_and_last(curve: list[tuple[int, float]]) -> tuple[int, float, float]:
    """The lowest point's step and value, and the level at the end. Medians of three see past one bad validation."""
    values = [value for _, value in curve]
    levels = [median(values[max(0, place - 1) : place + 2]) for place in range(len(values))]
    best = min(range(len(values)), key=lambda place: (levels[place], values[place]))
    return curve[best][0], levels[best], median(values[-3:])


def _by_loss(history: History) -> tuple[int, str] | None:
    curve = [(it.step, it.loss) for it in history.trace.validations if it.loss is not None and math.isfinite(it.loss)]
    if len(curve) < MIN_VALIDATIONS:
        return None
    step, best, last = _best_and_last(curve)
    start, then, end = max(history.losses[0], history.first_loss), history.loss_near(step, 20), history.last_loss
    if last - best > max(TURNED * abs(best), SIZEABLE * abs(start)) and fall(then, end) > TURNED and last > end:
        training = f"the training loss fell from {then:.3g} to {end:.3g}"
        return step, f"The held-out loss rose from {best:.3g} to {last:.3g} while {training}."
    midway = median(value for _, value in curve[len(curve) // 3 : 2 * len(curve) // 3 + 1])
    # A held-out loss on another scale, such as a sum, would pass for a gap.
    stuck = last > SIZEABLE * start and fall(midway, last) < STALLED and best < 3 * start
    if stuck and 0 <= end < MEMORISED * start:
        return step, f"The training loss fell from {start:.3g} to {end:.2g}; the held-out loss stopped at {last:.3g}."
    return None


def _by_accuracy(history: History) -> tuple[int, str] | None:
    measured = [(it.step, it.accuracy) for it in history.trace.validations]
    curve = [(step, -accuracy) for step, accuracy in measured if accuracy is not None and math.isfinite(accuracy)]
    if len(curve) < MIN_VALIDATIONS:
        return None
    step, best, last = _best_and_last(curve)
    whole = 100 if best < -1 else 1
    if last - best > ACCURACY_LOST * whole and fall(history.loss_near(step, 20), history.last_loss) > TURNED:
        return step, f"The held-out accuracy fell from {-best:.3g} to {-last:.3g} while the training loss kept falling."
    return None


def _by_coverage(history: History) -> Finding | None:
    """A JEPA's views keep its loss from falling far, so a stuck sampler shows in it only as a gap."""
    coverage, validations = history.trace.coverage, history.trace.validations
    if coverage is None or coverage.distinct > NARROW * min(coverage.drawn, coverage.available):
        return None
    held_out = median(validation.loss for validation in validations[-3:])
    if not fall(held_out, history.last_loss) > TURNED:
        return None
    return Finding(
        cause="overfitting",
        kind="few_samples",
        severity="warning",
        evidence=f"The last {coverage.drawn} samples were the same {coverage.distinct} of {coverage.available}. "
        f"The loss is {history.last_loss:.3g} on them, and {held_out:.3g} held out.",
        fix=Fix(text="Mend the sampler, so that it draws from all of the training samples."),
    )


def overfitting(history: History) -> Iterator[Finding]:
    if not history.points:
        return
    if finding := _by_coverage(history):
        yield finding
    elif found := _by_loss(history) or _by_accuracy(history):
        step, evidence = found
        fix = Fix(text=f"Train on more data, augment or regularise more, or stop near step {step + 1}.")
        yield Finding(cause="overfitting", severity="warning", step=step, evidence=evidence, fix=fix)


def data_leakage(history: History) -> Iterator[Finding]:
    overlaps = {overlap.kind: overlap for overlap in history.trace.overlaps if overlap.found}
    real, slight = [], []
    for overlap in (overlaps[kind] for kind in OVERLAPS if kind in overlaps):
        identified = overlap.kind in ("same_sample", "same_subject")
        beyond_chance = overlap.found - overlap.by_chance - 3 * math.sqrt(overlap.by_chance)
        if identified or beyond_chance >= max(3, FEW_DUPLICATES * overlap.checked):
            real.append(overlap)
        elif overlap.kind == "exact_duplicates":
            slight.append(overlap)
    if found := real or slight:
        found = found[:1] if found[0].kind == "same_sample" else found
        counts = "; ".join(f"{it.found} of {it.checked} held-out samples {OVERLAPS[it.kind]}" for it in found)
        yield Finding(
            cause="data_leakage",
            kind=found[0].kind,
            severity="critical" if found[0].kind == "same_sample" else "warning" if real else "info",
            step=found[0].step,
            evidence=f"{counts}." if real else f"{counts}: too few, or too likely by chance, to flatter a score.",
            fix=Fix(text="Split by subject or source, before any augmentation, and drop the copies."),
        )


def _more_data_or_fewer_steps(finding: Finding, history: History, config: Config) -> Changes:
    if finding.kind == "few_samples":
        return {}
    if config.data.subset_frac < 1:
        return {"data.subset_frac": 1.0}
    share = ((finding.step or 0) + 1) / (history.trace.planned_steps or history.length)
    if config.train.epochs:
        return {"train.epochs": float(f"{share * config.train.epochs:.2g}")}
    return {"train.steps": max(1, round(share * config.train.steps))}


OVERFITTING = Rule(overfitting, remedy=_more_data_or_fewer_steps)
LEAKAGE = Rule(data_leakage)
