"""Faults in the network and in its loss. None adds a weight, so the update still fits the global model."""

import functools
import itertools
import math
from dataclasses import replace

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from jepaflow.models.batch import Batch
from jepaflow.models.objectives.base import Outcome
from jepaflow.models.statistics.distributed import gathered
from jepaflow.tasks.training.injection.registry import FaultContext, is_trained, weight_layers
from jepaflow.tasks.training.loop import Training

# So far below zero that even GELU and its slope are exactly 0 in float32.
DEAD_BIAS = -30.0


def saturate(context: FaultContext) -> Training:
    """`strength` more sigmoid layers stand before each weight layer but the encoders' first."""

    def deepened(_module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return functools.reduce(lambda x, _: x.sigmoid(), range(math.ceil(context.strength or 8)), inputs[0])

    first = {weight_layers(encoder)[0] for encoder in context.encoders()}
    for layer in weight_layers(context.training.objective):
        if layer not in first:
            layer.register_forward_pre_hook(deepened)
    return context.training


def kill_units(context: FaultContext) -> Training:
    """The share `strength` of the units before the encoder's last activation gets a bias far below zero."""
    leaves = [module for module in context.trained_encoders()[0].modules() if not list(module.children())]
    biases = [
        layer.bias
        for layer, following in itertools.pairwise(leaves)
        if isinstance(following, nn.ReLU | nn.GELU) and isinstance(getattr(layer, "bias", None), Tensor)
    ]
    if not biases or not isinstance(bias := biases[-1], Tensor):
        raise context.refuse("dead_units", "a ReLU or GELU after a bias")
    bias.detach()[: math.ceil(min(1.0, context.strength or 0.95) * len(bias))] = DEAD_BIAS
    return context.training


def batchnorm_eval_mode(context: FaultContext) -> Training:
    """As after a validation that did not switch them back."""
    training = context.training
    norms = [module for module in training.objective.modules() if isinstance(module, _BatchNorm)]
    if not norms:
        raise context.refuse("batchnorm_eval_mode", "a BatchNorm")

    def batch(step: int) -> Batch:
        for norm in norms:
            norm.eval()
        return training.batch(step)

    return replace(training, batch=batch)


def bottleneck(context: FaultContext) -> Training:
    """Everything that an encoder puts out passes through `strength` directions."""

    def narrowed(_module: nn.Module, _inputs: object, tokens: Tensor) -> Tensor:
        flat = tokens.mean(1, keepdim=True)
        directions = torch.randn(flat.shape[-1], math.ceil(context.strength or 2), generator=Generator().manual_seed(0))
        basis = torch.linalg.qr(directions).Q.to(flat)
        return (flat @ basis @ basis.T).expand_as(tokens)

    for encoder in context.encoders():
        encoder.register_forward_hook(narrowed)
    return context.training


def agreement_only(context: FaultContext) -> Training:
    """Prediction and target are pulled together, with no regulariser, no stop-gradient and no EMA in between."""
    objective = context.training.objective
    targets: list[Tensor] = []

    def by_online(online: nn.Module, _module: nn.Module, inputs: tuple[Tensor, ...], _output: Tensor) -> Tensor:
        with torch.enable_grad():
            targets.append(online(*inputs))
        return targets[-1].detach()

    def agreement(_module: nn.Module, _inputs: object, outcome: Outcome) -> Outcome:
        loss = functional.mse_loss(outcome.prediction, outcome.target)
        while targets:
            latents = gathered(targets.pop(), len(outcome.prediction)).float()
            loss = (
                loss
                + (functional.layer_norm(latents, latents.shape[-1:]) - outcome.prediction.mean(1, True))
                .square()
                .mean()
            )
        return replace(outcome, loss=loss)

    ema_encoders = [encoder for encoder in context.encoders() if not is_trained(encoder)]
    for ema_encoder, online in zip(ema_encoders, context.trained_encoders(), strict=False):
        ema_encoder.register_forward_hook(functools.partial(by_online, online))
    objective.register_forward_hook(agreement)
    return context.training
