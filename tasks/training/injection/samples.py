"""Faults in what is trained on."""

import math
from dataclasses import replace

import numpy as np
import torch

from jepaflow.models.batch import Batch
from jepaflow.tasks.training.injection.registry import FaultContext
from jepaflow.tasks.training.loop import Training


def non_finite_input(context: FaultContext) -> Training:
    """`strength` values of each batch are NaN."""

    def batch(step: int) -> Batch:
        clean = context.training.batch(step)
        x = clean.x.contiguous().clone()
        # Around the middle of the first sample, where no crop or mask can miss them all.
        middle, half = x[0].numel() // 2, math.ceil((context.strength or x[0].numel()) / 2)
        x.view(-1)[max(0, middle - half) : middle + half] = math.nan
        return replace(clean, tensors={**clean.tensors, "x": x})

    return replace(context.training, batch=batch)


def train_on_holdout(context: FaultContext) -> Training:
    """The share `strength` of each batch comes from the held-out samples."""
    if not len(context.holdout):
        raise context.refuse("data_leakage", "held-out samples at each site")

    def batch(step: int) -> Batch:
        clean = context.training.batch(step)
        count = math.ceil(min(1.0, context.strength or 0.25) * len(clean))
        leaked = context.holdout.batch((step * count + np.arange(count)) % len(context.holdout)).to(clean.x.device)
        return Batch(
            {
                name: torch.cat([leaked.tensors.get(name, leaked.x), tensor[count:]])
                for name, tensor in clean.tensors.items()
            },
            torch.cat([leaked.ids, clean.ids[count:]]),
            torch.cat([leaked.groups, clean.groups[count:]]),
        )

    return replace(context.training, batch=batch)


def few_samples(context: FaultContext) -> Training:
    """The sampler draws from one training sample in `strength`, and from 16 in all by default."""
    train = context.train
    kept = np.arange(0, len(train), max(1, round(context.strength or len(train) / 16)))

    def batch(step: int) -> Batch:
        clean = context.training.batch(step)
        return train.batch(kept[(step * len(clean) + np.arange(len(clean))) % len(kept)]).to(clean.x.device)

    return replace(context.training, batch=batch)
