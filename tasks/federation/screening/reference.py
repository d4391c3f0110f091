"""Trying weights on the coordinator's reference samples.

An objective's own loss cannot judge an update, since collapse lowers it. The score here is how badly predictions pick
their own targets out of a batch (InfoNCE, on centred unit vectors): a constant encoder does no better than chance.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from jepaflow.models.objectives.base import Outcome
from jepaflow.models.seeding import seed_for
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.training.device import device_here

TEMPERATURE = 0.2  # soft enough that every sample of a batch adds to the gradient
SMALLEST_BATCH, LARGEST_BATCH = 16, 64  # fewer say too little of spread; more would cost more than a training step
TINY = 1e-30


@dataclass(frozen=True)
class ReferenceScore:
    """`spread` is the log of the targets' standard deviation from sample to sample."""

    loss: float
    mismatch: float
    spread: float

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss + self.mismatch + self.spread)


def mismatch(outcome: Outcome) -> Tensor:
    predictions, targets = (
        functional.normalize((side - side.mean(0)).flatten(1).float()) for side in (outcome.prediction, outcome.target)
    )
    own = torch.arange(len(predictions), device=predictions.device)
    return functional.cross_entropy(predictions @ targets.T / TEMPERATURE, own)


class Reference:
    """Passes use the batch's own statistics, so that sites whose BatchNorm buffers honestly differ compare alike."""

    def __init__(self, run: Run, samples: Samples) -> None:
        self._samples, self._seed = samples, run.config.seed
        self._device = device_here(run.environment.device)
        self._objective = run.untrained().to(self._device).train()
        self._backward_passes = math.ceil(run.sites_a_round / 2)  # half a training step for each update
        size = min(max(run.config.train.batch_size, SMALLEST_BATCH), LARGEST_BATCH)
        rows = np.random.default_rng(seed_for(self._seed, "reference")).permutation(len(samples))
        self._batches = rows[: len(rows) // size * size].reshape(-1, size) if len(rows) >= size else rows[None]

    @classmethod
    def of(cls, run: Run) -> "Reference | None":
        selection = run.data.reference
        return cls(run, Samples(selection)) if selection and selection.count >= SMALLEST_BATCH else None

    @torch.no_grad()
    def score(self, weights: Mapping[str, Tensor]) -> ReferenceScore:
        """One forward pass, on the same batch and views for any weights."""
        self._objective.load_state_dict(weights)
        outcome = self._forward(self._batches[0], "trial")
        deviation = float(outcome.target.cpu().double().var(0).mean().sqrt())
        return ReferenceScore(float(outcome.loss), float(mismatch(outcome)), math.log(deviation + TINY))

    @torch.enable_grad()
    def descent_direction(self, weights: Mapping[str, Tensor], names: Sequence[str], round_number: int) -> Tensor:
        """The direction in which these weights lower the mismatch fastest, as one vector."""
        self._objective.load_state_dict(weights)
        self._objective.zero_grad()
        for index in range(min(self._backward_passes, len(self._batches))):
            rows = self._batches[(round_number * self._backward_passes + index) % len(self._batches)]
            if (loss := mismatch(self._forward(rows, round_number, index))).requires_grad:
                loss.backward()
        parameters = map(self._objective.get_parameter, names)
        gradients = (torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in parameters)
        return -torch.cat([gradient.flatten() for gradient in gradients]).cpu()

    def _forward(self, rows: np.ndarray, *purpose: int | str) -> Outcome:
        seed = seed_for(self._seed, "reference", *purpose)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return self._objective(self._samples.batch(rows).to(self._device), torch.Generator().manual_seed(seed))
