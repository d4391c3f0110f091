"""The cheap looks at a site's held-out samples that tell overfitting and leakage."""

import numpy as np
import torch
from torch import Tensor

from jepaflow.models.batch import Batch
from jepaflow.tasks.faults.recording.split import duplicates
from jepaflow.tasks.faults.trace import Overlap
from jepaflow.tasks.training.loop import Training
from jepaflow.tasks.training.source import SampleSource

# A validation is one forward pass, a third of a step: at this spacing it costs under 1% of the run.
SHORTEST_PERIOD, MOST_VALIDATIONS = 50, 40
# The search for duplicates reads at most this many training samples or values, and a quarter as many held-out ones.
MOST_SAMPLES, MOST_VALUES = 4096, 2**24


def validation_due(step: int, total_steps: int) -> bool:
    return (step + 1) % max(SHORTEST_PERIOD, total_steps // MOST_VALIDATIONS) == 0


def _spaced(samples: SampleSource, count: int) -> Batch:
    return samples.batch(np.linspace(0, len(samples) - 1, min(count, len(samples))).astype(np.int64))


@torch.no_grad()
def validate(training: Training, holdout: SampleSource, like: Batch) -> float:
    """The loss on the same held-out batch and views each time. In eval mode, so that no statistic moves."""
    objective = training.objective
    modes = [(module, module.training) for module in objective.modules()]
    objective.eval()
    try:
        with training.precision():
            batch = _spaced(holdout, len(like)).to(like.x.device)
            return objective(batch, torch.Generator().manual_seed(0)).loss.item()
    finally:
        for module, mode in modes:
            module.training = mode


def check_split(
    ids: np.ndarray, groups: np.ndarray, first_step: int, train: SampleSource, holdout: SampleSource
) -> list[Overlap]:
    """`ids` and `groups` are of what the round really trained on. The samples themselves are compared once."""
    same_sample, same_subject = np.isin(holdout.ids, ids), np.isin(holdout.groups, groups)
    overlaps = [
        Overlap(kind="same_sample", step=first_step, found=int(same_sample.sum()), checked=len(holdout)),
        Overlap(kind="same_subject", step=first_step, found=int(same_subject.sum()), checked=len(holdout)),
    ]
    if first_step == 0:
        count = max(64, min(MOST_SAMPLES, MOST_VALUES // _spaced(train, 1).x.numel()))
        overlaps += duplicates(_rows(train, count), _rows(holdout, count // 4))
    return overlaps


def _rows(samples: SampleSource, count: int) -> Tensor:
    return _spaced(samples, count).x.flatten(1)
