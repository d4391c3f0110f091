"""Faults in the training code, the learning rate and the EMA update. The faulty code really runs."""

import math
from dataclasses import replace

from torch import Tensor, nn

from jepaflow.models.objectives.base import Outcome
from jepaflow.tasks.training.injection.registry import FaultContext, weight_layers
from jepaflow.tasks.training.loop import Training
from jepaflow.tasks.training.optimizers.base import Optimizer, StepContext


class _WithoutZeroGrad(Optimizer):
    def step(self, context: StepContext) -> Outcome:
        for group in self.inner.param_groups:
            group["lr"] = context.lr
        outcome = context.backward()
        if self.clip is not None:
            nn.utils.clip_grad_norm_(self.parameters.values(), self.clip)
        self.inner.step()
        return outcome


class _WithoutStep(Optimizer):
    def step(self, context: StepContext) -> Outcome:
        self.inner.zero_grad()
        return context.backward()


def _stepped_by(kind: type[Optimizer], training: Training) -> Training:
    return replace(training, optimizer=kind(training.objective, training.optimizer.inner, training.optimizer.clip))


def missing_zero_grad(context: FaultContext) -> Training:
    return _stepped_by(_WithoutZeroGrad, context.training)


def missing_step(context: FaultContext) -> Training:
    return _stepped_by(_WithoutStep, context.training)


def detached_graph(context: FaultContext) -> Training:
    """The encoder's output is detached, so that only what comes after it learns."""
    for encoder in context.trained_encoders():
        encoder.register_forward_hook(lambda _module, _inputs, tokens: tokens.detach())
    return context.training


def parameters_not_in_optimizer(context: FaultContext) -> Training:
    """The optimizer lacks the share `strength` of the encoder's layers, from the first on."""
    layers = weight_layers(context.trained_encoders()[0])
    forgotten = layers[: math.ceil(min(1.0, context.strength or 0.5) * len(layers))]
    left_out = {id(parameter) for layer in forgotten for parameter in layer.parameters()}
    for group in context.training.optimizer.inner.param_groups:
        group["params"] = [parameter for parameter in group["params"] if id(parameter) not in left_out]
    return context.training


def inplace_operation(context: FaultContext) -> Training:
    """A residual connection written as `+=`, onto a result that the backward pass needs."""

    def gated(_module: nn.Module, _inputs: object, tokens: Tensor) -> Tensor:
        gate = tokens.sigmoid()
        gate += tokens
        return gate

    context.trained_encoders()[0].register_forward_hook(gated)
    return context.training


def _scaled(training: Training, factor: float) -> Training:
    return replace(training, learning_rate=lambda step: factor * training.learning_rate(step))


def lr_too_high(context: FaultContext) -> Training:
    """The rate is `strength` times the schedule's."""
    return _scaled(context.training, context.strength or 1e4)


def lr_too_low(context: FaultContext) -> Training:
    """The rate is the schedule's over `strength`."""
    return _scaled(context.training, 1 / (context.strength or 1e4))


def fast_schedule(context: FaultContext) -> Training:
    """The scheduler is stepped `strength` times a step, as one meant for epochs is when stepped for each batch."""
    training, first, speed = context.training, context.first_step, context.strength or 30

    def learning_rate(step: int) -> float:
        return training.learning_rate(min(training.total_steps, first + round(max(0, step - first) * speed)))

    return replace(training, learning_rate=learning_rate)


def frozen_target(context: FaultContext) -> Training:
    """The EMA update is never called."""
    objective = context.training.objective
    if not objective.ema_modules:
        raise context.refuse("ema_misconfigured", "an EMA target")
    objective.after_step = lambda step, total_steps: None  # type: ignore[method-assign]
    return context.training
