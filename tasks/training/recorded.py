"""A site's round of training, with what the fault rules need written down as it goes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from jepaflow.configs.schema import Config
from jepaflow.configs.training import Injection
from jepaflow.models.objectives.base import Objective, Outcome
from jepaflow.tasks.faults.recording.recorder import Recorder
from jepaflow.tasks.faults.recording.representation import mean_cosine
from jepaflow.tasks.faults.trace import Coverage, Trace
from jepaflow.tasks.training import loop
from jepaflow.tasks.training.batches import SampleSource
from jepaflow.tasks.training.held_out import check_split, validate, validation_due
from jepaflow.tasks.training.injection.registry import inject_faults
from jepaflow.tasks.training.loop import Step, Training
from jepaflow.tasks.training.optimizers.base import Optimizer, StepContext

# At every step, the cosine alone would cost 0.8% of a small model's training.
COSINE_PERIOD = 5


@dataclass(frozen=True)
class Recorded:
    """`metrics` are the round's means. `error` is the exception that ended it, if one did."""

    trace: Trace
    metrics: dict[str, float]
    samples: int
    error: str | None


class _BeforeClipping(Optimizer):
    """Shows the recorder each gradient as the backward pass left it."""

    def __init__(self, optimizer: Optimizer, recorder: Recorder) -> None:
        self._optimizer, self._recorder = optimizer, recorder
        self.follows_schedule = optimizer.follows_schedule

    def step(self, context: StepContext) -> Outcome:
        def observed() -> Outcome:
            outcome = context.backward()
            self._recorder.read_gradients()
            return outcome

        self._recorder.lr = context.lr
        return self._optimizer.step(replace(context, backward=observed, show_gradients=self._recorder.read_gradients))

    def to_evaluation_weights(self) -> bool:
        return self._optimizer.to_evaluation_weights()


def train_recorded(
    training: Training,
    steps: range,
    config: Config,
    faults: Sequence[Injection],
    train: SampleSource,
    holdout: SampleSource,
) -> Recorded:
    """Take the steps, suffering `faults`, and end at the evaluation weights.

    The round ends early at an exception, or at a loss that is not finite.
    """
    schedule, objective = training.learning_rate, training.objective
    training = inject_faults(training, faults, config, train, holdout)
    recorder = Recorder(objective, training.optimizer.inner, steps.start, _followers(objective))
    training = replace(training, optimizer=_BeforeClipping(training.optimizer, recorder))
    curves: dict[str, list[float]] = defaultdict(list)
    seen: list[tuple[Tensor, Tensor]] = []
    error = None
    try:
        recorder.begin()
        for step in loop.train(training, steps):
            seen.append((step.batch.ids, step.batch.groups))
            if not math.isfinite(_record(step, recorder, curves)):
                break
            if validation_due(step.number, training.total_steps) and len(holdout) > 1:
                recorder.validation(validate(training, holdout, step.batch))
            if step.number + 1 in steps:
                recorder.begin()
        loop.prepare_for_evaluation(training, steps.stop)
    except Exception as raised:
        error = recorder.crashed(raised)
    finally:
        recorder.close()
    facts: dict[str, object] = {}
    if seen:
        ids, groups = (torch.cat(column).cpu().numpy() for column in zip(*seen, strict=True))
        recorder.overlaps += check_split(ids, groups, steps.start, train, holdout) if len(holdout) else []
        asked = schedule(recorder.step - 1)
        coverage = Coverage(drawn=len(ids), distinct=len(set(ids.tolist())), available=len(train))
        gain = recorder.lr / asked if asked else 1.0
        facts = {"lr_gain": gain if training.optimizer.follows_schedule else 0.0, "coverage": coverage}
    trace = recorder.trace(training.total_steps).model_copy(update=facts)
    return Recorded(trace, _means(curves, trace), sum(len(ids) for ids, _ in seen), error)


def _followers(objective: Objective) -> list[Tensor]:
    return [weight for name in objective.ema_modules for weight in objective.get_submodule(name).parameters()]


def _record(step: Step, recorder: Recorder, curves: dict[str, list[float]]) -> float:
    outcome, loss = step.outcome, step.outcome.loss.item()
    recorder.end(loss, [step.batch.x], None, outcome.features, outcome.prediction, outcome.target)
    curves["loss"].append(loss)
    if not math.isnan(recorder.lr):
        curves["lr"].append(recorder.lr)
    if step.number % COSINE_PERIOD == 0 or not curves["cosine"]:
        curves["cosine"].append(mean_cosine(outcome.prediction, outcome.target))
    for name, term in outcome.terms.items():
        curves[name].append(term.item())
    if step.ema_momentum is not None:
        curves["ema_rate"].append(step.ema_momentum)
    return loss


def _means(curves: dict[str, list[float]], trace: Trace) -> dict[str, float]:
    for snapshot in trace.snapshots:
        curves["grad_norm"].append(math.hypot(*(layer.grad_norm or 0.0 for layer in snapshot.layers.values())))
        if snapshot.representation:
            curves["feature_variance"].append(snapshot.representation.variance)
            curves["effective_rank"].append(snapshot.representation.effective_rank)
    return {name: sum(values) / len(values) for name, values in curves.items()}
