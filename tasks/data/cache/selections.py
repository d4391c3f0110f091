"""A selection of the cache: its rows, split and labels, and its samples, which stay on disk until asked for."""

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import write_atomically
from jepaflow.models.batch import Batch
from jepaflow.tasks.data.cache.dataset import Dataset, open_dataset
from jepaflow.tasks.data.cache.hashing import name_of
from jepaflow.tasks.data.modality import as_float
from jepaflow.tasks.data.prepared import Selection


@dataclass(frozen=True)
class Chosen:
    """`rows` of a dataset. `held_out` is [n], and `labels` [n, len(targets)] with classes in the run's order."""

    dataset: Dataset
    rows: np.ndarray
    held_out: np.ndarray
    labels: np.ndarray
    targets: tuple[str, ...]

    def __getitem__(self, where: np.ndarray) -> "Chosen":
        return Chosen(self.dataset, self.rows[where], self.held_out[where], self.labels[where], self.targets)

    def column(self, name: str) -> np.ndarray:
        return self.dataset.table[name][self.rows]


def write_selection(chosen: Chosen, folder: Path) -> Selection:
    folder.mkdir(parents=True, exist_ok=True)
    dataset = os.path.relpath(chosen.dataset.folder.resolve(), folder.resolve())
    path = folder / f"{name_of(dataset, chosen.rows, chosen.held_out, chosen.labels, chosen.targets)}.npz"
    if not path.exists():
        content, targets = io.BytesIO(), np.array(chosen.targets, str)
        np.savez(
            content, dataset=dataset, rows=chosen.rows, held_out=chosen.held_out, labels=chosen.labels, targets=targets
        )
        write_atomically(path, content.getvalue())
    return Selection(path=str(path), count=len(chosen.rows), groups=len(np.unique(chosen.column("group"))))


def read_selection(selection: Selection) -> Chosen:
    path = Path(selection.path)
    if not path.is_file():
        raise InputError(f"{path}: this run's prepared data is no longer in the cache. Start a new run.")
    with np.load(path) as stored:
        dataset = open_dataset((path.parent / str(stored["dataset"])).resolve())
        return Chosen(dataset, stored["rows"], stored["held_out"], stored["labels"], tuple(stored["targets"].tolist()))


class Samples:
    """Rows count from 0 within the selection. Their order depends on content only, not on names or paths."""

    def __init__(self, selection: Selection) -> None:
        self._chosen = chosen = read_selection(selection)
        self._table = chosen.dataset.table
        self._timed = chosen.dataset.description.layout.spec.rate is not None
        self.held_out = chosen.held_out

    def __len__(self) -> int:
        return len(self._chosen.rows)

    @cached_property
    def ids(self) -> np.ndarray:
        return self._chosen.column("id")

    @cached_property
    def groups(self) -> np.ndarray:
        return self._chosen.column("group")

    @cached_property
    def start_seconds(self) -> np.ndarray | None:
        """Where each window starts in its recording; None for images."""
        return self._chosen.column("start_seconds") if self._timed else None

    def batch(self, rows: np.ndarray) -> Batch:
        at, table = self._chosen.rows[rows], self._table
        tensors = {"x": torch.from_numpy(as_float(self._chosen.dataset.read(table["pack"][at], table["row"][at])))}
        if self._timed:
            tensors["ptt_ms"] = torch.from_numpy(table["ptt_ms"][at])
        return Batch(tensors, torch.from_numpy(table["id"][at]), torch.from_numpy(table["group"][at]))

    def batches(self, size: int, rows: np.ndarray | None = None) -> Iterator[Batch]:
        rows = np.arange(len(self)) if rows is None else rows
        for start in range(0, len(rows), size):
            yield self.batch(rows[start : start + size])

    def labels(self, target: str) -> np.ndarray:
        """float64, NaN where missing; a class is its place in the target's `classes`."""
        return self._chosen.labels[:, self._chosen.targets.index(target)].copy()

    def names(self, rows: np.ndarray) -> list[str]:
        names = self._chosen.dataset.names
        return [names[index] for index in self._table["name"][self._chosen.rows[rows]]]
