"""A selection's file: which rows of which prepared folder, with their side of the split and their labels."""

import io
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.data.cache.dataset import Dataset, open_dataset
from jepaflow.tasks.data.cache.hashing import name_of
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


def path_of(selection: Selection) -> Path:
    return Workspace.current().cached(selection.path)


def read_selection(selection: Selection) -> Chosen:
    path = path_of(selection)
    if not path.is_file():
        raise InputError(f"{path}: this run's prepared data is no longer in the cache. Start a new run.")
    with np.load(path) as stored:
        dataset = open_dataset((path.parent / str(stored["dataset"])).resolve())
        return Chosen(dataset, stored["rows"], stored["held_out"], stored["labels"], tuple(stored["targets"].tolist()))
