"""What the one training loop asks of anything that it trains."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from torch import Generator, Tensor, nn

from jepaflow.models.batch import Batch, SampleSource
from jepaflow.models.embedder import Embedder
from jepaflow.models.frozen.model import FrozenModel

Precision = Callable[[], AbstractContextManager[object]]


class Role(StrEnum):
    """How a tensor of an objective's state is federated."""

    TRAINABLE = "trainable"  # sent as a delta, applied by the server optimizer
    EMA = "ema"  # sent as a delta, applied as it is
    BUFFER = "buffer"  # sent as a value
    LOCAL = "local"  # never leaves its site
    FITTED = "fitted"  # fitted from sums before the rounds, and in no update
    FROZEN = "frozen"  # stored once by hash, and in no update or checkpoint


@dataclass(frozen=True)
class Outcome:
    """One forward pass. Prediction and target are [B, T, D]; features are the encoder's pooled output, [B, F]."""

    loss: Tensor
    terms: Mapping[str, Tensor]
    prediction: Tensor
    target: Tensor
    features: Tensor


class Objective(nn.Module):
    """Built from (Config, InputSpec). All randomness comes from the CPU generator that it is handed."""

    input_kind = "image"
    alignment_threshold = 0.5
    ema_modules: tuple[str, ...] = ()
    local_modules: tuple[str, ...] = ()
    fitted_modules: tuple[str, ...] = ()

    def forward(self, batch: Batch, generator: Generator) -> Outcome:
        raise NotImplementedError

    def views(self, batch: Batch, generator: Generator) -> Tensor:
        """[V ≥ 2, B, *shape]: versions of each sample that a good encoder should take for the same thing."""
        raise NotImplementedError

    def embedders(self) -> dict[str, Embedder]:
        """The ways to embed a sample, by name. The first takes every channel, and is the one that is verified."""
        raise NotImplementedError

    def backward(self, batch: Batch, generator: Generator, precision: Precision) -> Outcome:
        """Add this batch's gradients to the parameters'."""
        with precision():
            outcome = self(batch, generator)
        outcome.loss.backward()
        return outcome

    def training_batches(self, samples: SampleSource) -> Callable[[np.ndarray], Batch]:
        """From rows of a site's training samples to their batch."""
        return samples.batch

    def after_step(self, step: int, total_steps: int) -> float | None:
        """Move what follows the weights, such as an EMA target; returns the momentum used, if any."""
        return None

    def embedder(self) -> Embedder:
        return next(iter(self.embedders().values()))

    def roles(self) -> dict[str, Role]:
        parameters = {name for name, _ in self.named_parameters(remove_duplicate=False)}

        frozen = [name for name, module in self.named_modules() if isinstance(module, FrozenModel)]
        whole = {Role.FROZEN: frozen, Role.FITTED: self.fitted_modules, Role.LOCAL: self.local_modules}

        def role(name: str) -> Role:
            for found, modules in whole.items():
                if name.startswith(tuple(f"{module}." for module in modules)):
                    return found
            if name not in parameters:
                return Role.BUFFER
            return Role.EMA if name.startswith(tuple(f"{module}." for module in self.ema_modules)) else Role.TRAINABLE

        return {name: role(name) for name in self.state_dict()}

    def weights(self) -> dict[str, Tensor]:
        """A contiguous copy of the whole state but what is frozen, on the CPU."""
        roles, state = self.roles(), self.state_dict()
        return {name: state[name].detach().cpu().contiguous().clone() for name in state if roles[name] != Role.FROZEN}


def names_with_role(roles: Mapping[str, Role], *wanted: Role) -> list[str]:
    return sorted(name for name, role in roles.items() if role in wanted)
