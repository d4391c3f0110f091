"""The one training loop: it drives an objective with an optimizer."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Generator, nn
from torch.nn.modules.batchnorm import _BatchNorm

from jepaflow.models.batch import Batch
from jepaflow.models.objectives.base import Objective, Outcome, Precision
from jepaflow.tasks.training.optimizers.base import Optimizer, StepContext

# With 8 batches of 64, a mean is measured to 4% of its standard deviation; a running mean does little better.
STATISTICS_BATCHES = 8


@dataclass(frozen=True)
class Training:
    """Everything that a step needs. `batch` and `learning_rate` take the step's number, counted from 0."""

    objective: Objective
    optimizer: Optimizer
    batch: Callable[[int], Batch]
    learning_rate: Callable[[int], float]
    total_steps: int
    generator: Generator
    precision: Precision
    add_penalty_gradients: Callable[[], None] | None = None


@dataclass(frozen=True)
class Step:
    number: int
    batch: Batch
    outcome: Outcome
    lr: float
    ema_momentum: float | None


class Proximal:
    """FedProx (Li et al., 2020): add μ/2 · ‖w − w₀‖² to a site's loss, w₀ being the round's global weights.

    Adds the term's gradient, μ · (w − w₀), once a step, however many backward passes the objective makes.
    """

    def __init__(self, model: nn.Module, strength: float) -> None:
        self.strength = strength
        self.anchors = [(weight, weight.detach().clone()) for weight in model.parameters() if weight.requires_grad]

    def __call__(self) -> None:
        for weight, anchor in self.anchors:
            if weight.grad is not None:
                weight.grad.add_(weight.detach() - anchor, alpha=self.strength)


def train(training: Training, steps: range) -> Iterator[Step]:
    """Take the steps one by one; the caller records them, and may stop early."""
    objective = training.objective.train()
    for number in steps:
        batch, lr = training.batch(number), training.learning_rate(number)
        outcome = training.optimizer.step(StepContext(number, batch, lr, functools.partial(_backward, training, batch)))
        yield Step(number, batch, outcome, lr, objective.after_step(number, training.total_steps))


def prepare_for_evaluation(training: Training, steps_taken: int) -> None:
    """Call before the weights are scored or stored. Training can go on from there."""
    if training.optimizer.to_evaluation_weights():
        _measure_batchnorm(training, range(max(0, steps_taken - STATISTICS_BATCHES), steps_taken))


@torch.no_grad()
def _measure_batchnorm(training: Training, steps: range) -> None:
    """The running statistics were gathered under other weights: take them again, on the last batches."""
    modules = training.objective.train().modules()
    momenta = {norm: norm.momentum for norm in modules if isinstance(norm, _BatchNorm) and norm.training}
    generator = Generator().manual_seed(steps.stop)
    for count, number in enumerate(steps if momenta else (), start=1):
        for norm in momenta:
            norm.momentum = 1 / count
        with training.precision():
            training.objective(training.batch(number), generator)
    for norm, momentum in momenta.items():
        norm.momentum = momentum


def _backward(training: Training, batch: Batch) -> Outcome:
    outcome = training.objective.backward(batch, training.generator, training.precision)
    if training.add_penalty_gradients:
        training.add_penalty_gradients()
    return outcome
