import numpy as np
import pytest
import torch

from jepaflow.models.batch import Batch
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective


class Verbatim(Encoder):
    def __init__(self, width):
        super().__init__()
        self.gain, self.width, self.tokens = torch.nn.Parameter(torch.ones(())), width, 1

    def forward(self, x):
        return self.gain * x


class Transparent(Objective):
    """Its features are its one-channel signal, so a test decides them. Views add noise of spread 1."""

    def __init__(self, width):
        super().__init__()
        spec = InputSpec(kind="signal", channels=("x",), size=(width,), mean=(0,), std=(1,))
        self.backbone = Embedder(spec, Verbatim(width), "mean")

    def views(self, batch, generator):
        return batch.x + torch.randn(2, *batch.x.shape, generator=generator)

    def embedders(self):
        return {"x": self.backbone}


class InMemory:
    """Samples whose inputs and labels are the given arrays."""

    def __init__(self, features, labels=None, groups=None, ids=None):
        self.features, self.columns = np.asarray(features, np.float32), labels or {}
        self.ids = np.arange(len(features)) if ids is None else ids
        self.groups = self.ids if groups is None else groups

    def __len__(self):
        return len(self.ids)

    def part(self, rows):
        labels = {name: values[rows] for name, values in self.columns.items()}
        return InMemory(self.features[rows], labels, self.groups[rows], self.ids[rows])

    def batch(self, rows):
        x, ids, groups = (torch.from_numpy(column[rows]) for column in (self.features, self.ids, self.groups))
        return Batch({"x": x[:, None]}, ids, groups)

    def batches(self, size, rows=None):
        rows = np.arange(len(self)) if rows is None else rows
        return (self.batch(rows[start : start + size]) for start in range(0, len(rows), size))

    def labels(self, name):
        return self.columns[name].astype(np.float64)


@pytest.fixture
def transparent():
    return Transparent


@pytest.fixture
def in_memory():
    return InMemory


@pytest.fixture
def rng():
    return np.random.default_rng(0)
