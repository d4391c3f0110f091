"""Mistakes in how fast things move."""

from dataclasses import replace

from jepaflow.tasks.training.injection.context import FaultContext
from jepaflow.tasks.training.loop import Training


def _scaled(training: Training, factor: float) -> Training:
    return replace(training, learning_rate=lambda step: factor * training.learning_rate(step))


def lr_too_high(context: FaultContext) -> Training:
    """The rate is `strength` times the schedule's."""
    return _scaled(context.training, context.strength or 1e4)


def lr_too_low(context: FaultContext) -> Training:
    """The rate is the schedule's over `strength`."""
    return _scaled(context.training, 1 / (context.strength or 1e4))


def hasty_schedule(context: FaultContext) -> Training:
    """The scheduler is stepped `strength` times a step, as one meant for epochs is when stepped for each batch."""
    training, first, haste = context.training, context.first_step, context.strength or 30

    def learning_rate(step: int) -> float:
        return training.learning_rate(min(training.total_steps, first + round(max(0, step - first) * haste)))

    return replace(training, learning_rate=learning_rate)


def frozen_target(context: FaultContext) -> Training:
    """The EMA update is never called."""
    objective = context.training.objective
    if not objective.ema_modules:
        raise context.refuse("ema_misconfigured", "an EMA target")
    objective.after_step = lambda step, total_steps: None  # type: ignore[method-assign]
    return context.training
