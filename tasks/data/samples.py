"""A selection, opened for training or evaluation. Samples stay on disk until a batch asks for them."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch

from jepaflow.models.batch import Batch
from jepaflow.tasks.data.cache.packs import extra_columns
from jepaflow.tasks.data.cache.selections import read_selection
from jepaflow.tasks.data.modality import as_float
from jepaflow.tasks.data.prepared import Selection


class Samples:
    """Rows count from 0 within the selection. Their order depends on content only, not on names or paths."""

    def __init__(self, selection: Selection) -> None:
        self._chosen = chosen = read_selection(selection)
        self._table = chosen.dataset.table
        self._timed = chosen.dataset.description.layout.spec.rate is not None
        self._extras = extra_columns(self._table.dtype) if self._timed else []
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

    @cached_property
    def reasons(self) -> np.ndarray:
        """Why `suggest` picked each sample, as a `Reason`'s number. Only the data of its tables has that column."""
        return (
            self._chosen.column("reason") if "reason" in (self._table.dtype.names or ()) else np.zeros(len(self), "i1")
        )

    def batch(self, rows: np.ndarray) -> Batch:
        at, table = self._chosen.rows[rows], self._table
        tensors = {"x": torch.from_numpy(as_float(self._chosen.dataset.read(table["pack"][at], table["row"][at])))}
        tensors |= {name: torch.from_numpy(table[name][at]) for name in self._extras}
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
