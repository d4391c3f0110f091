"""`jepaflow.load`."""

import os
from collections.abc import Iterator

import numpy as np
import torch

from jepaflow.configs.errors import InputError
from jepaflow.configs.names import suggestion
from jepaflow.tasks.data.inputs import Source, read_inputs
from jepaflow.tasks.tracking.card import StoredModel
from jepaflow.tasks.tracking.registry import load_model


class Model:
    """A registered encoder, with its own preprocessing."""

    def __init__(self, stored: StoredModel) -> None:
        self._stored = stored
        self.weights_hash = stored.card.weights_hash
        self.encoder = stored.card.encoder
        self.pooling = stored.card.pooling

    def embed(self, source: Source, *, tokens: bool = False, signal: str | None = None) -> np.ndarray:
        """float32 [N, D] for a file, a folder, a list of paths or an array; with `tokens`, [N, patches, width].

        For recordings there is a row for each window, and `signal` is `ecg`, `ppg` or `both`.
        """
        return np.concatenate([chunk["tokens" if tokens else "embeddings"] for chunk in self.chunks(source, signal)])

    def chunks(self, source: Source, signal: str | None = None) -> Iterator[dict[str, np.ndarray]]:
        """The same a few hundred rows at a time: `embeddings`, `tokens`, `names`, and the times of windows."""
        card, embedders = self._stored.card, self._stored.objective.embedders()
        if signal is not None and signal not in embedders:
            raise InputError(f"--signal: this model does not embed {signal!r}. {suggestion(signal, embedders)}")
        embedder = embedders[signal] if signal else self._stored.objective.embedder()
        for chunk in read_inputs(source, card.spec, card.config.data, embedder.channels):
            with torch.no_grad():
                embeddings, tokens = embedder(torch.from_numpy(chunk.x))
            yield {"embeddings": embeddings.numpy(), "tokens": tokens.numpy(), **chunk.columns}


def load(model: str | os.PathLike[str]) -> Model:
    """`model` is an MLflow model URI, such as `models:/digits@champion`."""
    return Model(load_model(os.fspath(model)))
