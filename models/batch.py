"""A batch: named tensors, with each sample's id and group."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from jepaflow.models.upload import upload


@dataclass(frozen=True)
class Batch:
    """`tensors["x"]` is the input, [B, *InputSpec.shape]. `ids` and `groups` are int64 [B] hashes."""

    tensors: Mapping[str, Tensor]
    ids: Tensor
    groups: Tensor
    # What `to` uploaded. `replace` does not copy it, so it cannot go stale.
    _sources: Mapping[str, Tensor] | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def x(self) -> Tensor:
        return self.tensors["x"]

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, places: list[int]) -> "Batch":
        return Batch(
            {name: tensor[places] for name, tensor in self.tensors.items()}, self.ids[places], self.groups[places]
        )

    def to(self, device: torch.device) -> "Batch":
        moved = replace(self, tensors={name: upload(tensor, device) for name, tensor in self.tensors.items()})
        object.__setattr__(moved, "_sources", self.tensors)
        return moved

    def on_cpu(self, name: str) -> Tensor:
        """Without waiting for the device."""
        return (self._sources or self.tensors)[name].cpu()


class SampleSource(Protocol):
    @property
    def ids(self) -> np.ndarray: ...

    @property
    def groups(self) -> np.ndarray: ...

    def __len__(self) -> int: ...

    def batch(self, rows: np.ndarray) -> Batch: ...
