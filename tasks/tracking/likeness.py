"""Holding a stored or exported model to the live one."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from jepaflow.configs.errors import IntegrityError
from jepaflow.models.embedder import Embedder
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.verification.head import Head

CHECKED_SAMPLES = 7
# Exported kernels may add in another order; a wrong weight or normalisation is off by far more.
RELATIVE_TOLERANCE = 1e-4
# A head sums over all features, and their rounding with them.
HEAD_TOLERANCE = 1e-3

Outputs = Mapping[str, np.ndarray]


def made_up_samples(spec: InputSpec) -> torch.Tensor:
    """Seeded noise with the data's mean and spread, for where no real sample is at hand."""
    noise = torch.randn(CHECKED_SAMPLES, *spec.shape, generator=torch.Generator().manual_seed(0))
    mean, std = (torch.tensor(values).view(-1, *[1] * len(spec.size)) for values in (spec.mean, spec.std))
    return (noise * std + mean).clamp(*spec.bounds) if spec.bounds else noise * std + mean


@torch.no_grad()
def live_outputs(embedder: Embedder, head: Head | None, x: np.ndarray) -> dict[str, np.ndarray]:
    embeddings = embedder(torch.from_numpy(x))[0].numpy()
    return {"embeddings": embeddings, **(head.outputs(embeddings) if head else {})}


def check_alike(what: str, copy: Callable[[np.ndarray], Outputs], live: Outputs, x: np.ndarray) -> float:
    """For a batch and for one sample. Returns the largest difference, as a share of the output's largest value."""
    largest = 0.0
    for rows in (x, x[:1]):
        answers = copy(rows)
        for name, expected in live.items():
            answer = answers.get(name)
            if answer is None or answer.shape != expected[: len(rows)].shape:
                raise IntegrityError(f"{what} does not give the live model's {name}, in their shape.")
            if name == "label":
                runner_up, best = np.sort(np.pad(live["probabilities"][: len(rows)], ((0, 0), (1, 0))))[:, -2:].T
                gap = float(((answer != expected[: len(rows)]) & (best - runner_up > 2 * HEAD_TOLERANCE)).mean())
            else:
                gap = float(np.abs(answer - expected[: len(rows)]).max() / max(np.abs(expected).max(), 1e-30))
            if not gap <= (RELATIVE_TOLERANCE if name == "embeddings" else HEAD_TOLERANCE):
                raise IntegrityError(f"{what} differs from the live model in its {name}, by {gap:.2g}.")
            largest = max(largest, gap)
    return largest
