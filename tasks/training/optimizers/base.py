"""How weights move."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from jepaflow.configs.support.names import resolve
from jepaflow.configs.training import TrainConfig
from jepaflow.models.batch import Batch
from jepaflow.models.objectives.base import Outcome

OPTIMIZERS = {
    "adamw": "jepaflow.tasks.training.optimizers.base:adamw",
    "nadamw": "jepaflow.tasks.training.optimizers.base:nadamw",
    "nesterov": "jepaflow.tasks.training.optimizers.base:nesterov",
    "muon": "jepaflow.tasks.training.optimizers.muon:muon",
    "schedule_free_adamw": "jepaflow.tasks.training.optimizers.schedule_free:ScheduleFree",
}
# Any name that ends in .py is an AlgoPerf submission: its optimizer, and its checks before a run. They stand outside
# the table because a remote site accepts every name in it, and a submission is the user's own code.
SUBMISSION = "jepaflow.tasks.experiments.algoperf.adapter:Submitted"
SUBMISSION_PLANNER = "jepaflow.tasks.experiments.algoperf.planning:plan_submission"


@dataclass(frozen=True)
class StepContext:
    """One step, as its optimizer sees it. `backward` adds the batch's gradients to the parameters'.

    An optimizer that makes its own backward passes calls `show_gradients`, if there is one, with theirs in place.
    """

    number: int
    batch: Batch
    lr: float
    backward: Callable[[], Outcome]
    show_gradients: Callable[[], None] | None = None


class Optimizer:
    """Owns a step from clearing the gradients to moving the weights. Its state is named tensors."""

    follows_schedule = True

    def __init__(self, model: nn.Module, inner: torch.optim.Optimizer, clip: float | None) -> None:
        self.inner = inner
        self.clip = clip
        self.parameters = dict(model.named_parameters())

    def step(self, context: StepContext) -> Outcome:
        for group in self.inner.param_groups:
            group["lr"] = context.lr
        self.inner.zero_grad()
        outcome = context.backward()
        if self.clip is not None:
            nn.utils.clip_grad_norm_(self.parameters.values(), self.clip)
        self.inner.step()
        return outcome

    def to_evaluation_weights(self) -> bool:
        """Put the weights that are meant for use in the model, until the next step. True if those are other weights."""
        return False

    def evaluated(self, steps_taken: int, metrics: Mapping[str, float]) -> None:
        """Told each of a trial's evaluations."""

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
            like = parameter if value.shape == parameter.shape else value
            # NAdam reads its counters on the CPU, which would wait for a GPU twice for each parameter.
            on_cpu = isinstance(self.inner, torch.optim.NAdam) and key in ("step", "mu_product")
            device = "cpu" if on_cpu else parameter.device
            self.inner.state[parameter][key] = torch.empty_like(like, device=device).copy_(value)


def decay_groups(parameters: Iterable[Tensor], config: TrainConfig) -> list[dict[str, Any]]:
    """Gains and biases are not decayed."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    return [
        {"params": [parameter for parameter in trainable if parameter.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [parameter for parameter in trainable if parameter.ndim <= 1], "weight_decay": 0.0},
    ]


def betas(config: TrainConfig) -> tuple[float, float]:
    return config.momentum or 0.9, config.beta2


def adamw(model: nn.Module, config: TrainConfig) -> Optimizer:
    """AdamW (Loshchilov and Hutter, 2019)."""
    inner = torch.optim.AdamW(decay_groups(model.parameters(), config), config.lr, betas(config), fused=True)
    return Optimizer(model, inner, config.clip)


def nadamw(model: nn.Module, config: TrainConfig) -> Optimizer:
    """AdamW with Nesterov momentum (Dozat, 2016). As in AlgoPerf's baseline, β₁ is constant."""
    inner = torch.optim.NAdam(
        decay_groups(model.parameters(), config),
        config.lr,
        betas(config),
        momentum_decay=math.inf,  # by default it starts at half of β₁, and takes some 20,000 steps to reach it
        decoupled_weight_decay=True,
        foreach=True,
    )
    return Optimizer(model, inner, config.clip)


def nesterov(model: nn.Module, config: TrainConfig) -> Optimizer:
    """SGD with Nesterov momentum (Sutskever et al., 2013). Its decay is an L2 penalty."""
    groups = decay_groups(model.parameters(), config)
    return Optimizer(
        model, torch.optim.SGD(groups, config.lr, betas(config)[0], nesterov=True, foreach=True), config.clip
    )


def is_submission(optimizer: str) -> bool:
    return optimizer.endswith(".py")


def build_optimizer(model: nn.Module, config: TrainConfig) -> Optimizer:
    return resolve(config.optimizer, OPTIMIZERS, "train.optimizer")(model, config)
