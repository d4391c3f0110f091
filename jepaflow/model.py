"""`jepaflow.load`."""

import os
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from jepaflow.tasks.data.inputs import OnFile, Source, read_inputs
from jepaflow.tasks.registry.card import StoredModel
from jepaflow.tasks.registry.versions import load_model

Columns = dict[str, np.ndarray]


class Model:
    """An encoder, with its own preprocessing and the heads that were fitted on it.

    `targets` maps each label that it predicts to its classes, in the order of `probabilities`; a number has none.
    """

    def __init__(self, stored: StoredModel, on_file: OnFile | None = None) -> None:
        self._stored, self._on_file = stored, on_file
        self.weights_hash = stored.card.weights_hash
        self.encoder = stored.card.encoder
        self.pooling = stored.card.pooling
        self.targets = {head.target: head.classes for head in stored.heads}

    def embed(self, source: Source, *, tokens: bool = False, signal: str | None = None) -> np.ndarray:
        """float32 [N, D] for a file, a folder, a list of paths or an array; with `tokens`, [N, patches, width].

        For recordings there is a row for each window, and `signal` is `ecg`, `ppg` or `both`.
        """
        return np.concatenate(
            [chunk["tokens" if tokens else "embeddings"] for chunk in self.chunks(source, signal=signal)]
        )

    def predict(self, source: Source, *, target: str | None = None) -> Columns:
        """`names`, and `label` [N] with `probabilities` [N, classes], or `value` [N]; for windows, their times too.

        Last come `confidence` and `unfamiliar` (0 or 1), as float32 [N]. They are NaN if the model has no record of
        what its training data was like.
        """
        return _joined(self.predictions(source, target=target))

    def classes(self, target: str | None = None) -> tuple[str, ...]:
        """The names of the columns of `predict`'s `probabilities`."""
        return self._stored.head(target).classes

    def chunks(self, source: Source, *, signal: str | None = None) -> Iterator[Columns]:
        """`embed`, a few hundred rows at a time: `embeddings`, `tokens`, `names`, and the times of windows."""
        card, embedder = self._stored.card, self._stored.embedder(signal)
        for chunk in read_inputs(source, card.spec, card.config.data, embedder.channels, self._on_file):
            with torch.no_grad():
                embeddings, tokens = embedder(torch.from_numpy(chunk.x))
            yield {"embeddings": embeddings.numpy(), "tokens": tokens.numpy(), **chunk.columns}

    def predictions(self, source: Source, *, target: str | None = None) -> Iterator[Columns]:
        """`predict`, a few hundred rows at a time."""
        head = self._stored.head(target)
        for chunk in self.chunks(source):
            del chunk["tokens"]
            outputs = head.outputs(chunk.pop("embeddings"))
            unknown = np.full(len(chunk["names"]), np.nan, np.float32)
            yield chunk | outputs | {"confidence": unknown, "unfamiliar": unknown}


def load(model: str | os.PathLike[str]) -> Model:
    """`model` is an MLflow model URI, such as `models:/digits@champion`; `hf:ID`; or an exported safetensors."""
    return Model(load_model(os.fspath(model)))


def _joined(chunks: Iterable[Columns]) -> Columns:
    parts = list(chunks)
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
