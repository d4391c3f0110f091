"""A site's round of training, recording what the fault rules need: the steps, the held-out loss and any leakage."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from jepaflow.configs.schema import Config
from jepaflow.configs.training import Injection
from jepaflow.models.batch import Batch, SampleSource
from jepaflow.models.objectives.base import Objective, Outcome
from jepaflow.tasks.faults.recording.layers import as_floats
from jepaflow.tasks.faults.recording.recorder import Recorder
from jepaflow.tasks.faults.recording.representation import mean_cosine
from jepaflow.tasks.faults.recording.split import duplicates
from jepaflow.tasks.faults.trace import Coverage, Overlap, Trace
from jepaflow.tasks.training import loop
from jepaflow.tasks.training.injection.registry import inject_faults
from jepaflow.tasks.training.loop import Step, Training
from jepaflow.tasks.training.optimizers.base import Optimizer, StepContext

# At every step, the cosine alone would cost 0.8% of a small model's training.
COSINE_PERIOD = 5
# A forward pass is a third of a step, so at this spacing validation costs about 0.5% of a run.
MIN_PERIOD, VALIDATIONS, MAX_PERIOD = 50, 8, 500
# Small batches are joined up to this many samples, or one wrong answer would pass for a trend.
VALIDATION_SAMPLES = 120
# The search for duplicates reads at most this many training samples or values, and a quarter as many held-out ones.
MAX_SAMPLES, MAX_VALUES = 4096, 2**24

# Tensors stay on their device until the round ends.
Curves = dict[str, list[float | Tensor]]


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
    """Take the steps, with `faults` injected, and end at the evaluation weights.

    The round ends early at an exception, or at a loss that is not finite.
    """
    schedule, objective = training.learning_rate, training.objective
    training = inject_faults(training, faults, config, train, holdout)
    recorder = Recorder(objective, training.optimizer.inner, steps.start, _ema_weights(objective))
    training = replace(training, optimizer=_BeforeClipping(training.optimizer, recorder))
    curves: Curves = defaultdict(list)
    seen: list[tuple[Tensor, Tensor]] = []
    error = None
    try:
        recorder.begin()
        for step in loop.train(training, steps):
            seen.append((step.batch.ids, step.batch.groups))
            _record(step, recorder, curves)
            if recorder.broken:
                break
            if validation_due(step.number, training.total_steps) and len(holdout) > 1:
                recorder.validation(validate(training, holdout, step.batch))
            if step.number + 1 in steps:
                recorder.begin()
        recorder.read_losses()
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


def _ema_weights(objective: Objective) -> list[Tensor]:
    return [weight for name in objective.ema_modules for weight in objective.get_submodule(name).parameters()]


def _record(step: Step, recorder: Recorder, curves: Curves) -> None:
    outcome, loss = step.outcome, step.outcome.loss.detach().reshape(())
    recorder.end(loss, [step.batch.x], None, outcome.features, outcome.prediction, outcome.target)
    curves["loss"].append(loss)
    if not math.isnan(recorder.lr):
        curves["lr"].append(recorder.lr)
    if step.number % COSINE_PERIOD == 0 or not curves["cosine"]:
        curves["cosine"].append(mean_cosine(outcome.prediction, outcome.target))
    for name, term in outcome.terms.items():
        curves[name].append(term.detach().reshape(()))
    if step.ema_momentum is not None:
        curves["ema_rate"].append(step.ema_momentum)


def _means(curves: Curves, trace: Trace) -> dict[str, float]:
    for snapshot in trace.snapshots:
        curves["grad_norm"].append(math.hypot(*(layer.grad_norm or 0.0 for layer in snapshot.layers.values())))
        if snapshot.representation:
            curves["feature_variance"].append(snapshot.representation.variance)
            curves["effective_rank"].append(snapshot.representation.effective_rank)
    return {name: sum(as_floats(values)) / len(values) for name, values in curves.items()}


def validation_due(step: int, total_steps: int) -> bool:
    return (step + 1) % min(max(MIN_PERIOD, total_steps // VALIDATIONS), MAX_PERIOD) == 0


def _spaced_rows(samples: SampleSource, count: int) -> np.ndarray:
    return np.linspace(0, len(samples) - 1, min(count, len(samples))).astype(np.int64)


@torch.no_grad()
def validate(training: Training, holdout: SampleSource, like: Batch) -> float:
    """The loss on the same held-out samples and views each time. In eval mode, so that no statistic moves."""
    # Whole batches, since some losses depend on the batch's size.
    batches = max(1, min(VALIDATION_SAMPLES, len(holdout)) // len(like))
    rows, generator = _spaced_rows(holdout, batches * len(like)), torch.Generator().manual_seed(0)
    with in_eval_mode(training.objective), training.precision():
        parts = (holdout.batch(rows[part::batches]).to(like.x.device) for part in range(batches))
        return sum(training.objective(batch, generator).loss.item() for batch in parts) / batches


@contextlib.contextmanager
def in_eval_mode(objective: Objective) -> Iterator[None]:
    modes = [(module, module.training) for module in objective.modules()]
    objective.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def check_split(
    ids: np.ndarray, groups: np.ndarray, first_step: int, train: SampleSource, holdout: SampleSource
) -> list[Overlap]:
    """`ids` and `groups` are of what the round really trained on. The samples themselves are compared once."""
    same_sample, same_subject = np.isin(holdout.ids, ids), np.isin(holdout.groups, groups)
    overlaps = [
        Overlap(kind="same_sample", step=first_step, found=int(same_sample.sum()), checked=len(holdout)),
        Overlap(kind="same_subject", step=first_step, found=int(same_subject.sum()), checked=len(holdout)),
    ]
    if first_step == 0:
        count = max(64, min(MAX_SAMPLES, MAX_VALUES // _rows(train, 1).numel()))
        overlaps += duplicates(_rows(train, count), _rows(holdout, count // 4))
    return overlaps


def _rows(samples: SampleSource, count: int) -> Tensor:
    return samples.batch(_spaced_rows(samples, count)).x.flatten(1)
