"""`jepaflow.load`."""

import logging
import os
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from jepaflow.configs.support.text import counted
from jepaflow.tasks.data.inputs import OnFile, Source, read_inputs
from jepaflow.tasks.evaluation.multi_label import MultiLabel
from jepaflow.tasks.evaluation.novelty import embed_with_features, is_much
from jepaflow.tasks.registry.card import StoredModel
from jepaflow.tasks.registry.versions import load_model

logger = logging.getLogger(__name__)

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
        self.targets = stored.targets

    def embed(self, source: Source, *, tokens: bool = False, signal: str | None = None) -> np.ndarray:
        """float32 [N, D] for a file, a folder, a list of paths or an array; with `tokens`, [N, patches, width].

        For recordings there is a row for each window, and `signal` picks one group of channels, such as `ppg`.
        """
        return np.concatenate(
            [chunk["tokens" if tokens else "embeddings"] for chunk in self.chunks(source, signal=signal)]
        )

    def predict(self, source: Source, *, target: str | None = None) -> Columns:
        """`names`, and `label` [N] with `probabilities` [N, classes], or `value` [N]; for windows, their times too.

        Last come `confidence` and `unfamiliar` (0 or 1), as float32 [N]. They are NaN if the model has no record of
        what its training data was like. For several findings, `label` is as `Mass|Effusion`.
        """
        return _joined(self.predictions(source, target=target))

    def classes(self, target: str | None = None) -> tuple[str, ...]:
        """The names of the columns of `predict`'s `probabilities`."""
        return self._stored.predictor(target).classes

    def chunks(self, source: Source, *, signal: str | None = None) -> Iterator[Columns]:
        """`embed`, a few hundred rows at a time: `embeddings`, `tokens`, `names`, and the times of windows."""
        card, embedder = self._stored.card, self._stored.embedder(signal)
        for chunk in read_inputs(source, card.spec, card.config.data, embedder.channels, self._on_file):
            with torch.no_grad():
                embeddings, tokens = embedder(torch.from_numpy(chunk.x))
            yield {"embeddings": embeddings.numpy(), "tokens": tokens.numpy(), **chunk.columns}

    def predictions(self, source: Source, *, target: str | None = None) -> Iterator[Columns]:
        """`predict`, a few hundred rows at a time. It ends by logging a warning if much was unfamiliar."""
        card, predictor, embedder = self._stored.card, self._stored.predictor(target), self._stored.embedder(None)
        samples = unfamiliar = 0
        for chunk in read_inputs(source, card.spec, card.config.data, embedder.channels, self._on_file):
            embeddings, features = embed_with_features(embedder, torch.from_numpy(chunk.x))
            outputs = predictor.outputs(embeddings)
            confidence, flags = np.full((2, len(embeddings)), np.nan, np.float32)
            if detector := self._stored.detector:
                confidence[:], flags[:] = detector.familiarity(features), detector.unfamiliar(features)
            if isinstance(predictor, MultiLabel):
                confidence *= predictor.confidence(outputs["probabilities"])
            elif predictor.classes:
                confidence *= outputs["probabilities"].max(1)
            samples, unfamiliar = samples + len(flags), unfamiliar + int((flags == 1).sum())
            yield chunk.columns | outputs | {"confidence": confidence, "unfamiliar": flags}
        if is_much(unfamiliar, samples):
            logger.warning(
                "Warning: the input is unlike the model's training data in %s of %s. Do not trust the answers that "
                "are marked `unfamiliar`. Check the input, or train with such data.",
                f"{unfamiliar:,}",
                counted(samples, "sample"),
            )


def load(model: str | os.PathLike[str]) -> Model:
    """`model` is an MLflow model URI, such as `models:/digits@champion`; `hf:ID`; or an exported safetensors."""
    return Model(load_model(os.fspath(model)))


def _joined(chunks: Iterable[Columns]) -> Columns:
    parts = list(chunks)
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
