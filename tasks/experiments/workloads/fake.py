"""Noise in the shape of a workload's data, for a check that needs no files."""

from typing import Any

import numpy as np

from jepaflow.configs.schema import Config
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.two_signals import SIGNALS
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.experiments.algoperf.noise import Noise
from jepaflow.tasks.experiments.workloads.splits import Split, Splits

CLASSES, SCORED = 10, 10
GREY_SOURCES = {"digits": 8, "fashion-mnist": 28}


def fake_splits(config: Config) -> Splits:
    spec = fake_spec(config)
    classes = tuple(map(str, range(CLASSES))) if spec.kind == "image" or config.workload.network else ()
    target = Target(name="label", kind="classification" if classes else "regression", classes=classes, labelled=0)

    def split(count: int, seed: int) -> Split:
        samples: Any = Noise(spec, count, seed)
        return Split(Pool.of([samples]), np.arange(float(count)) % CLASSES, config.workload.network is not None)

    return Splits(spec, target, split(2 * config.train.batch_size, 0), *(split(SCORED, seed) for seed in (1, 2, 3)))


def fake_spec(config: Config) -> InputSpec:
    data = config.data
    if data.kind == "signal":
        size = (round(data.signals.window * data.signals.rate),)
        return InputSpec(kind="signal", channels=SIGNALS, size=size, mean=(0, 0), std=(1, 1), rate=data.signals.rate)
    grey = GREY_SOURCES.get(str(data.source))
    side = data.image_size if isinstance(data.image_size, int) else grey or 32
    count = data.channels if isinstance(data.channels, int) else 1 if grey else 3
    channels = tuple(map(str, range(count)))
    return InputSpec(kind="image", channels=channels, size=(side, side), mean=(0.5,) * count, std=(0.3,) * count)
