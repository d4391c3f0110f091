"""The drill's labelled samples, in memory, and the ways in which a split can leak."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.batch import Batch
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.experiments.drill.cases import Case

MAX_TRAINING, MAX_HELD_OUT = 4000, 400
# About five grey levels of 255: what saving a copy as a JPEG does.
COPY_NOISE = 0.02


@dataclass(frozen=True)
class LabelledSamples:
    x: Tensor
    y: Tensor
    ids: np.ndarray
    groups: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def batch(self, rows: np.ndarray) -> Batch:
        tensors = {"x": self.x[rows], "y": self.y[rows]}
        return Batch(tensors, torch.from_numpy(self.ids[rows]), torch.from_numpy(self.groups[rows]))


@dataclass(frozen=True)
class Split:
    spec: InputSpec
    classes: int
    train: LabelledSamples
    holdout: LabelledSamples


def split_of(case: Case, config: Config) -> Split:
    data = prepare_data(config, Workspace.current().cache)
    target = next((target for target in data.targets if target.classes), None)
    if target is None:
        raise InputError(f"{case.source}: the drill trains classifiers, and found no classes. Give a folder for each.")
    random = np.random.default_rng(case.seed)

    def drawn(samples: Samples, limit: int) -> LabelledSamples:
        labels = samples.labels(target.name)
        rows = np.sort(random.permutation(np.flatnonzero(~np.isnan(labels)))[:limit])
        return LabelledSamples(
            samples.batch(rows).x, torch.from_numpy(labels[rows]).long(), samples.ids[rows], samples.groups[rows]
        )

    train, holdout = (
        drawn(Samples(data.sites[0].train), MAX_TRAINING),
        drawn(Samples(data.sites[0].holdout), MAX_HELD_OUT),
    )
    if case.flaw in ("exact_duplicates", "near_duplicates", "same_subject"):
        holdout = _leaking(train, holdout, case, random)
    return Split(data.spec, len(target.classes), train, holdout)


def _leaking(
    train: LabelledSamples, holdout: LabelledSamples, case: Case, random: np.random.Generator
) -> LabelledSamples:
    """The share `strength` of the held-out samples become copies of training samples, under ids of their own."""
    count = min(len(train), round((case.strength or 0.1) * len(holdout)))
    places, originals = random.permutation(len(holdout))[:count], random.permutation(len(train))[:count]
    copies, x, y, groups = train.x[originals], holdout.x.clone(), holdout.y.clone(), holdout.groups.copy()
    if case.flaw == "near_duplicates":
        copies = (copies + torch.from_numpy(random.normal(0, COPY_NOISE, copies.shape)).float()).clamp(0, 1)
    elif case.flaw == "same_subject":
        # A second picture of the same thing, too far off to be found by its pixels.
        copies, groups[places] = copies.roll(2, -1), train.groups[originals]
    x[places], y[places] = copies, train.y[originals]
    return replace(holdout, x=x, y=y, groups=groups)
