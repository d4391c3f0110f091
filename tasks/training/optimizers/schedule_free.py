"""Schedule-Free AdamW (Defazio et al., 2024), from its authors' package.

Steps move z. The evaluation weights x are z's running average, and gradients are taken at y, between the two. A round
begins and ends at x, so x is what is federated, stored and exported; z is the site's private state.
"""

from collections.abc import Mapping

import torch
from schedulefree import AdamWScheduleFree
from torch import Tensor, nn

from jepaflow.configs.training import TrainConfig
from jepaflow.models.objectives.base import Outcome
from jepaflow.tasks.training.optimizers.base import Optimizer, StepContext, betas, decay_groups

# What the package keeps in its parameter groups, and the type of each.
COUNTERS = {"k": int, "weight_sum": float, "lr_max": float, "train_mode": bool}


class ScheduleFree(Optimizer):
    inner: AdamWScheduleFree

    def __init__(self, model: nn.Module, config: TrainConfig) -> None:
        groups = decay_groups(model.parameters(), config)
        super().__init__(model, AdamWScheduleFree(groups, config.lr, betas(config)), config.clip)
        self._next_step, self._earlier_weight = 0, 0.0

    def step(self, context: StepContext) -> Outcome:
        if not self.inner.param_groups[0]["train_mode"]:
            self._follow_other_sites(consecutive=context.number == self._next_step)
            self.inner.train()
        self._next_step = context.number + 1
        return super().step(context)

    def to_evaluation_weights(self) -> bool:
        self.inner.eval()
        for weight, state in self.inner.state.items():
            if "z" in state:
                state["x"] = weight.detach().clone()
        return True

    def _follow_other_sites(self, consecutive: bool) -> None:
        """Move z by what averaging did to x, scaled up by the last round's share in that running average.

        That gives every site's z the same mean over the round, though no z is sent. After a gap, z only shifts.
        """
        total = self.inner.param_groups[0]["weight_sum"]
        gain = total / (total - self._earlier_weight) if consecutive and total > self._earlier_weight else 1.0
        for weight, state in self.inner.state.items():
            if "x" in state:
                state["z"].add_(weight.detach() - state.pop("x"), alpha=gain)
        self._earlier_weight = total

    def state(self) -> dict[str, Tensor]:
        counters = [*(self.inner.param_groups[0][name] for name in COUNTERS), self._next_step, self._earlier_weight]
        return super().state() | {"counters": torch.tensor(counters, dtype=torch.float64)}

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        super().load_state({name: value for name, value in state.items() if name != "counters"})
        if "counters" in state:
            *counters, next_step, self._earlier_weight = state["counters"].tolist()
            self._next_step = int(next_step)
            for group in self.inner.param_groups:
                group.update(
                    {name: kind(value) for (name, kind), value in zip(COUNTERS.items(), counters, strict=True)}
                )
