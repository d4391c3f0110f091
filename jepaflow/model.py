"""`jepaflow.load`."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

import numpy as np
import torch

from jepaflow.configs.loading import Overrides, load_config, parse_overrides
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import counted
from jepaflow.models.inference import inference
from jepaflow.tasks.data.inputs import OnFile, Source, read_inputs
from jepaflow.tasks.evaluation.multi_label import MultiLabel
from jepaflow.tasks.evaluation.novelty import embed_with_features, is_much
from jepaflow.tasks.registry.card import StoredModel
from jepaflow.tasks.registry.versions import load_model
from jepaflow.tasks.training.device import choose_device
from jepaflow.tasks.verification.champion import FILTER_KEYS

logger = logging.getLogger(__name__)

Columns = dict[str, np.ndarray]
INPUT_KEYS = ("data.range", "data.exclude", "data.on_unreadable")


class Model:
    """An encoder, with its own preprocessing and the heads that were fitted on it.

    `targets` maps each label that it predicts to its classes, in the order of `probabilities`; a number has none.
    """

    def __init__(self, stored: StoredModel, on_file: OnFile | None = None, device: str = "auto") -> None:
        self._stored, self._on_file, self._device = stored, on_file, choose_device(device, "--device")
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

    def predict(self, source: Source, *, target: str | None = None, whole: bool = False) -> Columns:
        """`names`, and `label` [N] with `probabilities` [N, classes], or `value` [N]; for windows, their times too.

        Last come `confidence` and `unfamiliar` (0 or 1), as float32 [N]. They are NaN if the model has no record of
        what its training data was like. For several findings, `label` is as `Mass|Effusion`.
        With `whole` there is one row for each file, DICOM series or record, from its samples' mean embedding.
        """
        return _joined(self.predictions(source, target=target, whole=whole))

    def classes(self, target: str | None = None) -> tuple[str, ...]:
        """The names of the columns of `predict`'s `probabilities`."""
        return self._stored.predictor(target).classes

    def chunks(self, source: Source, *, signal: str | None = None) -> Iterator[Columns]:
        """`embed`, a few hundred rows at a time: `embeddings`, `tokens`, `names`, and the times of windows."""
        card, embedder = self._stored.card, self._stored.embedder(signal).to(self._device)
        for chunk in read_inputs(source, card.spec, card.config.data, embedder.channels, self._on_file):
            with inference():
                embeddings, tokens = embedder(torch.from_numpy(chunk.x).to(self._device))
            yield {"embeddings": embeddings.cpu().numpy(), "tokens": tokens.cpu().numpy(), **chunk.columns}

    def predictions(self, source: Source, *, target: str | None = None, whole: bool = False) -> Iterator[Columns]:
        """`predict`, a few hundred rows at a time. It ends by logging a warning if much was unfamiliar."""
        predictor, samples, unfamiliar = self._stored.predictor(target), 0, 0
        for chunk in _averaged(self._with_familiarity(source)) if whole else self._with_familiarity(source):
            del chunk["wholes"]
            outputs, confidence = predictor.outputs(chunk.pop("embeddings")), chunk.pop("familiarity")
            flags = np.rint(chunk.pop("unfamiliar"))  # a whole is unfamiliar if most of it is
            if isinstance(predictor, MultiLabel):
                confidence *= predictor.confidence(outputs["probabilities"])
            elif predictor.classes:
                confidence *= outputs["probabilities"].max(1)
            samples, unfamiliar = samples + len(flags), unfamiliar + int((flags == 1).sum())
            yield chunk | outputs | {"confidence": confidence, "unfamiliar": flags}
        if is_much(unfamiliar, samples):
            logger.warning(
                "Warning: the input is unlike the model's training data in %s of %s. Do not trust the answers that "
                "are marked `unfamiliar`. Check the input, or train with such data.",
                f"{unfamiliar:,}",
                counted(samples, "sample"),
            )

    def _with_familiarity(self, source: Source) -> Iterator[Columns]:
        card, embedder = self._stored.card, self._stored.embedder(None).to(self._device)
        for chunk in read_inputs(source, card.spec, card.config.data, embedder.channels, self._on_file):
            embeddings, features = embed_with_features(embedder, torch.from_numpy(chunk.x))
            familiarity, flags = np.full((2, len(embeddings)), np.nan, np.float32)
            if detector := self._stored.detector:
                familiarity[:], flags[:] = detector.familiarity(features), detector.unfamiliar(features)
            found = {"embeddings": embeddings, "familiarity": familiarity, "unfamiliar": flags}
            yield chunk.columns | found | {"wholes": chunk.wholes}


def _averaged(chunks: Iterable[Columns]) -> Iterator[Columns]:
    """A row for each whole. A head is linear, so on the mean embedding it gives the mean of the parts' scores."""
    keys = ("embeddings", "familiarity", "unfamiliar")
    parts = ((name, chunk, row) for chunk in chunks for row, name in enumerate(chunk["wholes"]))
    for name, own in groupby(parts, itemgetter(0)):
        sums, count = dict.fromkeys(keys, np.zeros(1)[0]), 0
        for _, chunk, row in own:
            sums, count = {key: sums[key] + chunk[key][row] for key in keys}, count + 1
        means = {key: np.array([sums[key] / count], np.float32) for key in keys}
        yield {"names": np.array([name]), "wholes": np.array([name]), **means}


def load(model: str | os.PathLike[str], *, set: Overrides = (), device: str = "auto") -> Model:
    """`model` is an MLflow model URI, such as `models:/digits@champion`; `hf:ID`; or an exported safetensors.

    `set` says how the input's files are read, as in `{"data.range": [0, 4095]}`. `device` is as `train.device`.
    """
    return Model(with_input_keys(load_model(os.fspath(model)), set), device=device)


def with_input_keys(stored: StoredModel, overrides: Overrides) -> StoredModel:
    if not (changes := parse_overrides(overrides)):
        return stored
    for key, _ in changes:
        of_files = key.startswith("data.signals.") and key.split(".")[2] not in FILTER_KEYS
        if key not in INPUT_KEYS and not of_files:
            raise InputError(
                f"--set {key}: is fixed by the model. What can be set: {', '.join(INPUT_KEYS)}, and the keys of "
                "data.signals that say how files are read."
            )
    data = load_config(Config(data=stored.card.config.data), changes).data
    config = stored.card.config.model_copy(update={"data": data})
    return replace(stored, card=stored.card.model_copy(update={"config": config}))


def _joined(chunks: Iterable[Columns]) -> Columns:
    parts = list(chunks)
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
