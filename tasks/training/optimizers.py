"""How weights move."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from jepaflow.configs.names import resolve
from jepaflow.configs.training import TrainConfig
from jepaflow.models.objectives.base import Outcome

OPTIMIZERS = {"adamw": "jepaflow.tasks.training.optimizers:adamw"}


class Optimizer:
    """Owns a step from clearing the gradients to moving the weights. Its state is named tensors."""

    def __init__(self, model: nn.Module, inner: torch.optim.Optimizer, clip: float | None) -> None:
        self.inner = inner
        self.clip = clip
        self.parameters = dict(model.named_parameters())

    def step(self, backward: Callable[[], Outcome], lr: float) -> Outcome:
        for group in self.inner.param_groups:
            group["lr"] = lr
        self.inner.zero_grad()
        outcome = backward()
        if self.clip is not None:
            nn.utils.clip_grad_norm_(self.parameters.values(), self.clip)
        self.inner.step()
        return outcome

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": value.detach().cpu().contiguous()
            for name, parameter in self.parameters.items()
            for key, value in self.inner.state.get(parameter, {}).items()
        }

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        for path, value in state.items():
            name, key = path.rsplit("/", 1)
            parameter = self.parameters[name]
            # A fused step reads a moment in its parameter's memory layout, whatever the moment's own strides say.
            like_parameter = value.shape == parameter.shape
            restored = torch.empty_like(parameter).copy_(value) if like_parameter else value.to(parameter.device)
            self.inner.state[parameter][key] = restored


def adamw(model: nn.Module, config: TrainConfig) -> Optimizer:
    """AdamW (Loshchilov and Hutter, 2019). Gains and biases are not decayed."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trainable if parameter.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [parameter for parameter in trainable if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return Optimizer(model, torch.optim.AdamW(groups, config.lr, fused=True), config.clip)


def build_optimizer(model: nn.Module, config: TrainConfig) -> Optimizer:
    return resolve(config.optimizer, OPTIMIZERS, "train.optimizer")(model, config)
