"""A frozen model's outputs on disk, memory-mapped, so that no input is passed through it twice.

`values` holds float16 rows, and `index` holds (key, row) records. Both only grow, and a row counts once a record names
it, so processes share them and a crash loses at most the batch that was being written.
"""

import functools
import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from jepaflow.configs.support.files import locked

KEY_BYTES = 16
RECORD = np.dtype([("key", f"V{KEY_BYTES}"), ("row", "<i8")])
VALUE = np.dtype("<f2")
LARGEST = float(np.finfo(VALUE).max)

# Given places among the keys, returns their rows of the cache.
Fill = Callable[[list[int]], np.ndarray]


def key_of(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).digest()[:KEY_BYTES]


class FeatureCache:
    def __init__(self, folder: Path, width: int) -> None:
        self._folder, self._width = folder, width
        self._rows: dict[bytes, int] = {}
        self._records_read = 0
        self._reading = threading.Lock()

    def rows(self, keys: Sequence[bytes], fill: Fill) -> np.ndarray:
        """Each key's row; `fill` is asked for those that have none. Of two processes' rows, the first stays."""
        if missing := self.missing(keys):
            records = np.zeros(len(missing), RECORD)
            records["key"], records["row"] = [keys[place] for place in missing], fill(missing)
            self._append("index", records.tobytes(), RECORD.itemsize)
            self._read_index()
        return np.array([self._rows[key] for key in keys], np.int64)

    def missing(self, keys: Sequence[bytes]) -> list[int]:
        if not all(key in self._rows for key in keys):
            self._read_index()
        return [place for place, key in enumerate(keys) if key not in self._rows]

    def add(self, features: Tensor) -> np.ndarray:
        """Stores [n, width], and returns its rows."""
        values = features.detach().cpu().float().numpy().clip(-LARGEST, LARGEST).astype(VALUE)
        return self._append("values", values.tobytes(), self._width * VALUE.itemsize) + np.arange(len(values))

    def read(self, rows: np.ndarray) -> Tensor:
        if not len(rows):
            return torch.empty(0, self._width)
        values = np.memmap(self._folder / "values", VALUE, "r", shape=(int(rows.max()) + 1, self._width))
        return torch.from_numpy(values[rows]).float()

    def _append(self, name: str, content: bytes, size: int) -> int:
        """After the last whole record of `size` bytes. Returns the number of records before it."""
        with locked(self._folder / "lock"), (self._folder / name).open("ab") as file:
            before = file.tell() // size
            file.truncate(before * size)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return before

    def _read_index(self) -> None:
        with self._reading:
            if not (path := self._folder / "index").exists():
                return
            count = path.stat().st_size // RECORD.itemsize - self._records_read
            for key, row in np.fromfile(path, RECORD, count, offset=self._records_read * RECORD.itemsize).tolist():
                self._rows.setdefault(key, row)
            self._records_read += count


def open_cache(folder: Path, width: int) -> FeatureCache:
    """A process keeps the index in memory between jobs, unless the folder was removed meanwhile."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / "lock"):
        if not (folder / "id").exists():
            (folder / "id").write_text(os.urandom(8).hex())
        return _opened(folder, width, (folder / "id").read_text())


@functools.lru_cache(maxsize=8)
def _opened(folder: Path, width: int, _id: str) -> FeatureCache:
    return FeatureCache(folder, width)
