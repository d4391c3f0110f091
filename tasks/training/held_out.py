"""The cheap looks at a site's held-out samples that tell overfitting and leakage."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from jepaflow.models.batch import Batch
from jepaflow.models.objectives.base import Objective
from jepaflow.tasks.faults.recording.split import duplicates
from jepaflow.tasks.faults.trace import Overlap
from jepaflow.tasks.training.batches import SampleSource
from jepaflow.tasks.training.loop import Training

# A forward pass is a third of a step, so at this spacing validation costs about 0.5% of a run.
SHORTEST_PERIOD, VALIDATIONS, LONGEST_PERIOD = 50, 8, 500
# Small batches are joined up to this many samples, or one wrong answer would pass for a trend.
VALIDATION_SAMPLES = 120
# The search for duplicates reads at most this many training samples or values, and a quarter as many held-out ones.
MAX_SAMPLES, MAX_VALUES = 4096, 2**24


def validation_due(step: int, total_steps: int) -> bool:
    return (step + 1) % min(max(SHORTEST_PERIOD, total_steps // VALIDATIONS), LONGEST_PERIOD) == 0


def _spaced_rows(samples: SampleSource, count: int) -> np.ndarray:
    return np.linspace(0, len(samples) - 1, min(count, len(samples))).astype(np.int64)


@torch.no_grad()
def validate(training: Training, holdout: SampleSource, like: Batch) -> float:
    """The loss on the same held-out samples and views each time. In eval mode, so that no statistic moves."""
    # Whole batches, since some losses depend on the batch's size.
    batches = max(1, min(VALIDATION_SAMPLES, len(holdout)) // len(like))
    rows, generator = _spaced_rows(holdout, batches * len(like)), torch.Generator().manual_seed(0)
    with in_eval_mode(training.objective), training.precision():
        parts = (holdout.batch(rows[part::batches]).to(like.x.device) for part in range(batches))
        return sum(training.objective(batch, generator).loss.item() for batch in parts) / batches


@contextlib.contextmanager
def in_eval_mode(objective: Objective) -> Iterator[None]:
    modes = [(module, module.training) for module in objective.modules()]
    objective.eval()
    try:
        yield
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
        count = max(64, min(MAX_SAMPLES, MAX_VALUES // _rows(train, 1).numel()))
        overlaps += duplicates(_rows(train, count), _rows(holdout, count // 4))
    return overlaps


def _rows(samples: SampleSource, count: int) -> Tensor:
    return samples.batch(_spaced_rows(samples, count)).x.flatten(1)
