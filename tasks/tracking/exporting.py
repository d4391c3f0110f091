"""Exporting a model as one file, which is written only once it has been read back and found to agree."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from jepaflow.configs.errors import InputError
from jepaflow.configs.files import write_atomically
from jepaflow.configs.schema import Config
from jepaflow.models.embedder import Embedder
from jepaflow.tasks.tracking.blueprint import Blueprint
from jepaflow.tasks.tracking.card import Prediction, StoredModel
from jepaflow.tasks.tracking.likeness import Outputs, check_alike, live_outputs, made_up_samples
from jepaflow.tasks.verification.head import Head

Encode = Callable[[Embedder, Head | None, Blueprint], bytes]
# The config is for a format that holds no code: it names the encoder to put the weights in.
Decode = Callable[[bytes, Config], Callable[[np.ndarray], Outputs]]


def export_model(
    model: StoredModel, signal: str | None, target: str | None, encode: Encode, decode: Decode, out: Path
) -> tuple[list[str], float]:
    """The names of the file's outputs, and how far they are from the live model's."""
    card, embedder = model.card, model.embedder(signal)
    whole = embedder is model.embedder(None)
    if target is not None and not whole:
        raise InputError(f"--target: the heads were fitted on both signals, not on {signal} alone. Leave one flag out.")
    head = model.head(target) if whole and (model.heads or target is not None) else None
    prediction = Prediction(target=head.target, classes=head.classes) if head else None
    content = encode(embedder, head, Blueprint.of(card, embedder.channels, prediction))
    x = made_up_samples(card.spec)[:, [card.spec.channels.index(channel) for channel in embedder.channels]].numpy()
    live = live_outputs(embedder, head, x)
    gap = check_alike(f"{out} was not written: it", decode(content, card.config), live, x)
    write_atomically(out, content)
    return list(live), gap
