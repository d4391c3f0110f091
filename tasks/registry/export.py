"""Exporting a model as one file, and checking the output parity of any stored copy with the live model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError, IntegrityError
from jepaflow.configs.support.files import write_atomically
from jepaflow.models.embedder import Embedder
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.evaluation.novelty import NoveltyDetector
from jepaflow.tasks.registry.card import ExportMetadata, Prediction, StoredModel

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


def check_parity(what: str, copy: Callable[[np.ndarray], Outputs], live: Outputs, x: np.ndarray) -> float:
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


@dataclass(frozen=True)
class Extras:
    """What only jepaflow reads from a file: the novelty detector, and the heads of the other findings."""

    detector: NoveltyDetector | None
    others: Mapping[Prediction, Head]


Encode = Callable[[Embedder, Head | None, ExportMetadata, Extras], bytes]
# The config is for a format that holds no code: it names the encoder to put the weights in.
Decode = Callable[[bytes, Config], Callable[[np.ndarray], Outputs]]


def export_model(
    model: StoredModel, signal: str | None, target: str | None, encode: Encode, decode: Decode, out: Path
) -> tuple[list[str], float]:
    """The names of the file's outputs, and how far they are from the live model's."""
    card, embedder = model.card, model.embedder(signal)
    whole = embedder is model.embedder(None)
    if target is not None and not whole:
        raise InputError(f"--target: the heads were fitted on all signals, not on {signal} alone. Leave one flag out.")
    findings = model.findings(target) if whole else []
    target = findings[0].target if findings else target
    head = model.head(target) if whole and (model.heads or target is not None) else None
    prediction = next((each for each in card.predictions if head and each.target == head.target), None)
    others = {each: model.head(each.target) for each in findings if each != prediction}
    extras = Extras(model.detector if whole else None, others)
    content = encode(embedder, head, ExportMetadata.of(card, embedder.channels, prediction), extras)
    x = made_up_samples(card.spec)[:, [card.spec.channels.index(channel) for channel in embedder.channels]].numpy()
    live = live_outputs(embedder, head, x)
    gap = check_parity(f"{out} was not written: it", decode(content, card.config), live, x)
    write_atomically(out, content)
    return list(live), gap
