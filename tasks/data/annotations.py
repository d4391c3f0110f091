"""Each sample's labels and group."""

from dataclasses import dataclass

import numpy as np

from jepaflow.configs.data import SourceConfig
from jepaflow.tasks.data.listing import File
from jepaflow.tasks.data.modality import Modality
from jepaflow.tasks.data.targets import Column, categories


@dataclass(frozen=True)
class Found:
    files: list[File]
    counts: np.ndarray
    names: list[str]
    trainable: np.ndarray
    origins: np.ndarray
    start_seconds: np.ndarray | None
    window_seconds: float
    others: list[File]


@dataclass(frozen=True)
class Annotations:
    labels: dict[str, Column]
    groups: np.ndarray
    grouping: str
    notes: list[str]
    tables: frozenset[str] = frozenset()


def annotate(found: Found, config: SourceConfig, modality: Modality) -> Annotations:
    texts: list[str | None] = []
    for file, count in zip(found.files, found.counts, strict=True):
        own = modality.own_labels(file.path)
        texts += [str(value) for value in own["label"]] if own else [file.folders[-1] if file.folders else None] * count
    labels = {"label": categories(texts)} if any(texts) and config.labels != "none" else {}
    return Annotations(labels, found.origins, modality.origin, [])
