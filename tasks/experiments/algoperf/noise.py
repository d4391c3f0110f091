"""Samples of noise, to try code on without any data."""

import numpy as np
import torch

from jepaflow.models.batch import Batch
from jepaflow.models.inputs import InputSpec
from jepaflow.models.seeding import seed_for

PULSE_DELAY_MS = 250.0


class Noise:
    """A SampleSource. Each sample is drawn when it is asked for, and is its own group."""

    def __init__(self, spec: InputSpec, count: int, seed: int) -> None:
        self._spec = spec
        self.ids = self.groups = np.arange(count) + (seed << 32)

    def __len__(self) -> int:
        return len(self.ids)

    def batch(self, rows: np.ndarray) -> Batch:
        ids, draw = torch.from_numpy(self.ids[rows]), torch.rand if self._spec.kind == "image" else torch.randn
        generators = (torch.Generator().manual_seed(seed_for(each)) for each in ids.tolist())
        tensors = {"x": torch.stack([draw(self._spec.shape, generator=generator) for generator in generators])}
        if self._spec.rate:
            tensors["ptt_ms"] = torch.full((len(ids),), PULSE_DELAY_MS)
        return Batch(tensors, ids, ids)
