"""A workload's samples, real or noise: those it trains on, and the three sets that it is scored with."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.training import SMALL_WORKLOADS
from jepaflow.models.batch import Batch
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.two_signals import SIGNALS
from jepaflow.tasks.data.prepared import PreparedData, Target
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.head_validation import declared_first
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.experiments.algoperf.planning import Noise
from jepaflow.tasks.experiments.algoperf.submission import Unsupported

# A trial is scored a dozen times. On 2,000 samples an accuracy is known to about a point.
MAX_KNOWN, MAX_SCORED = 1000, 2000
MIN_SCORED = 2
CLASSES, SCORED = 10, 10
GREY_SOURCES = {"digits": 8, "fashion-mnist": 28}


@dataclass(frozen=True)
class Split:
    """A SampleSource. `labels` are float64, and NaN where the data has none. Only `supervised` batches have them."""

    pool: Pool
    labels: np.ndarray
    supervised: bool

    @property
    def ids(self) -> np.ndarray:
        return self.pool.column(lambda samples: samples.ids)

    @property
    def groups(self) -> np.ndarray:
        return self.pool.column(lambda samples: samples.groups)

    def __len__(self) -> int:
        return len(self.pool)

    def take(self, rows: np.ndarray) -> "Split":
        return Split(self.pool.take(rows), self.labels[rows], self.supervised)

    def batch(self, rows: np.ndarray) -> Batch:
        batch = self.pool.batch(rows)
        classes = {"y": torch.from_numpy(self.labels[rows]).long()} if self.supervised else {}
        return replace(batch, tensors={**batch.tensors, **classes})


@dataclass(frozen=True)
class Splits:
    """`known` is not held out: a probe is fitted on it, and `train/` metrics are of it."""

    spec: InputSpec
    target: Target | None
    train: Split
    known: Split
    validation: Split
    test: Split


def real_splits(config: Config, data: PreparedData) -> Splits:
    """All sites as one. The hold-out's groups alternate between validation and test, whatever the seed."""
    if config.workload.network in SMALL_WORKLOADS:
        raise Unsupported(
            "the small forms of AlgoPerf's workloads have fake batches. Use `jepaflow check`, without --data."
        )
    if not data.readable:
        raise InputError("a workload needs its samples on this machine. Use `runner: local`, with data that is here.")
    supervised = config.workload.network is not None
    targets = [target for target in declared_first(data, config.verification) if target.classes or not supervised]
    target = targets[0] if targets else None
    if supervised and target is None:
        raise InputError(f"data.labels: {config.name} trains a classifier, and the data has no classes. Add labels.")

    def opened(*parts: str) -> Split:
        pool = Pool.of([Samples(getattr(site, part)) for site in data.sites for part in parts])
        labels = pool.column(lambda samples: samples.labels(target.name)) if target else np.full(len(pool), np.nan)
        return Split(pool, labels, supervised)

    def labelled(split: Split) -> Split:
        return split.take(np.flatnonzero(~np.isnan(split.labels))) if target else split

    train, scored = opened("train"), labelled(opened("labelled") if target else opened("train", "holdout"))
    held_out = scored.pool.column(lambda samples: samples.held_out)
    _, group = np.unique(scored.groups[held_out], return_inverse=True)
    validation, test = (scored.take(np.flatnonzero(held_out)[group % 2 == side][:MAX_SCORED]) for side in (0, 1))
    known = scored.take(np.flatnonzero(~held_out)[:MAX_KNOWN])
    train = labelled(train) if supervised else train
    if min(map(len, (train, known, validation, test))) < MIN_SCORED:
        raise InputError(
            f"data.holdout: {len(known)} {'labelled ' * bool(target)}samples are for training, {len(validation)} for "
            f"validation and {len(test)} for the test. Each needs {MIN_SCORED}: add data, or change data.holdout."
        )
    return Splits(data.spec, target, train, known, validation, test)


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
