"""The one training loop: it drives an objective with an optimizer."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Generator

from jepaflow.models.batch import Batch
from jepaflow.models.objectives.base import Objective, Outcome, Precision
from jepaflow.tasks.training.optimizers import Optimizer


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


def train(training: Training, steps: range) -> Iterator[Step]:
    """Take the steps one by one; the caller records them, and may stop early."""
    objective = training.objective.train()
    for number in steps:
        batch, lr = training.batch(number), training.learning_rate(number)
        outcome = training.optimizer.step(functools.partial(_backward, training, batch), lr)
        yield Step(number, batch, outcome, lr, objective.after_step(number, training.total_steps))


def _backward(training: Training, batch: Batch) -> Outcome:
    outcome = training.objective.backward(batch, training.generator, training.precision)
    if training.add_penalty_gradients:
        training.add_penalty_gradients()
    return outcome
