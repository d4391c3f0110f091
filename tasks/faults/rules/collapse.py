"""Features that no longer tell samples apart, or do so along a few directions only."""

import math
from collections.abc import Iterator

from jepaflow.configs.model import ModelConfig
from jepaflow.configs.schema import Config
from jepaflow.tasks.faults.finding import NOT_LEARNING, Changes, Finding, Fix, Rule
from jepaflow.tasks.faults.history import MIN_STEPS, History
from jepaflow.tasks.faults.trace import Representation, Snapshot

# A healthy I-JEPA's pooled features dip to a spread of 0.03 before they recover; from 0.001 they do not.
CONSTANT, BEYOND_RECOVERY = 0.01, 1e-3
# A BatchNorm keeps the features' spread up while the targets shrink to a point. A healthy dip is up to 15-fold.
SHRUNK, VANISHED = 40, 200
# Shares of the rank that a batch could have. Untrained transformers, the lowest of the healthy, use a fifth of it.
FEW_DIRECTIONS, LOW_RANK, MIN_POSSIBLE = 1 / 8, 1 / 10, 15


def _spread(batch: Representation) -> float:
    return min(batch.spread, 1.0 if batch.target_spread is None else batch.target_spread)


def collapse(history: History) -> Iterator[Finding]:
    batches = [snapshot.representation for snapshot in history.snapshots if snapshot.representation]
    widest = max((batch.target_variance or 0.0 for batch in batches), default=0.0)

    def shrinkage(batch: Representation) -> float:
        if batch.target_variance is None or not widest:
            return 1.0
        return widest / batch.target_variance if batch.target_variance else math.inf

    def constant(snapshot: Snapshot) -> bool | None:
        batch = snapshot.representation
        return None if batch is None else _spread(batch) < CONSTANT or shrinkage(batch) > SHRUNK

    run = history.lasting(constant)
    if not run or not (last := run[-1].representation) or history.length < MIN_STEPS // 2:
        return
    evidence = f"Different samples' outputs differ by {_spread(last):.2%} of their length"
    if shrinkage(last) > SHRUNK:
        evidence = f"The targets' variance over a batch fell from {widest:.2g} to {last.target_variance:.2g}"
    certain = _spread(last) < BEYOND_RECOVERY or shrinkage(last) > VANISHED
    yield Finding(
        cause="collapse",
        severity="critical" if certain and run[-1].step - run[0].step >= MIN_STEPS else "warning",
        step=run[0].step,
        evidence=evidence + ("." if last.cosine is None else f", at a prediction–target cosine of {last.cosine:.3f}."),
        fix=Fix(text="Restore what keeps samples apart: the regulariser, or the stop-gradient and the EMA target."),
    )


def dimensional_collapse(history: History) -> Iterator[Finding]:
    highest = max((shot.representation.effective_rank for shot in history.snapshots if shot.representation), default=0)

    def narrow(snapshot: Snapshot) -> bool | None:
        batch = snapshot.representation
        if batch is None or batch.full_rank < MIN_POSSIBLE:
            return None
        fell = batch.effective_rank < min(LOW_RANK * batch.full_rank, highest / 5)
        return batch.spread >= CONSTANT and (fell or batch.used_rank <= FEW_DIRECTIONS * batch.full_rank)

    if (run := history.lasting(narrow)) and (last := run[-1].representation):
        yield Finding(
            cause="dimensional_collapse",
            severity="warning",
            step=run[0].step,
            evidence=f"The features use {last.used_rank} of {last.full_rank} possible directions, with an "
            f"effective rank of {last.effective_rank:.1f}.",
            fix=Fix(text="Look for a narrow layer that everything passes through, or strengthen the regulariser."),
        )


def _remedy(finding: Finding, history: History, config: Config) -> Changes:
    model, default = config.model, ModelConfig()
    changes: Changes = {}
    if "lejepa" in model.objective and model.sigreg_weight < default.sigreg_weight / 5:
        changes["model.sigreg_weight"] = default.sigreg_weight
    if "lejepa" in model.objective and min(model.projector) < min(default.projector) / 4:
        changes["model.projector"] = list(default.projector)
    return changes


COMPLETE = Rule(collapse, {"collapse": NOT_LEARNING | {"dimensional_collapse", "dead_units"}}, _remedy)
DIMENSIONAL = Rule(dimensional_collapse, {"dimensional_collapse": NOT_LEARNING | {"collapse"}}, _remedy)
