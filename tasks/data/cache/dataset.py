"""A prepared folder: one source's samples, names, groups and labels, complete without the raw files."""

import json
import shutil
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import locked
from jepaflow.tasks.data.cache.packs import new_folder
from jepaflow.tasks.data.modality import Layout
from jepaflow.tasks.data.prepared import RecordReport, Target

FORMAT = 1
MARKER = "prepared.json"
MAX_OPEN_PACKS = 128  # each holds a file descriptor


class Description(Value):
    """`grouping` is the hold-out rule's key. `packs` gives each pack's size in bytes."""

    format: int = FORMAT
    layout: Layout
    packs: dict[str, int]
    targets: tuple[Target, ...]
    grouping: str
    notes: tuple[str, ...]
    records: tuple[RecordReport, ...]


@dataclass(frozen=True)
class Dataset:
    """`table` has a row a sample: its pack's index fields, and `pack`, `name`, `group`, `trainable`, `labels`."""

    folder: Path
    description: Description
    table: np.ndarray

    @cached_property
    def names(self) -> list[str]:
        return json.loads((self.folder / "names.json").read_text())

    @cached_property
    def _packs(self) -> list[Path]:
        return [self.folder / name for name in self.description.packs]

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.iterdir())

    def read(self, packs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Samples in their stored type, by their `pack` and `row`."""
        dtype, shape = self.description.layout.dtype, self.description.layout.spec.shape
        if len(self._packs) == 1:
            return _mapped(self._packs[0], dtype, shape)[rows]
        x = np.empty((len(rows), *shape), dtype)
        for pack in np.unique(packs):
            here = packs == pack
            x[here] = _mapped(self._packs[pack], dtype, shape)[rows[here]]
        return x


@lru_cache(MAX_OPEN_PACKS)
def _mapped(path: Path, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")).reshape(-1, *shape)


def is_prepared(path: Path) -> bool:
    return (path / MARKER).is_file()


def open_dataset(folder: Path) -> Dataset:
    fix = "Delete the cache and prepare it again from the raw files."
    try:
        stored = json.loads((folder / MARKER).read_text())
        if stored["format"] != FORMAT:
            raise InputError(f"{folder}: has format {stored['format']}, and this version reads {FORMAT}. {fix}")
        description = Description.model_validate(stored)
        for name, size in description.packs.items():
            if (folder / name).stat().st_size != size:
                raise InputError(f"{folder / name}: should have {size:,} bytes. {fix}")
        return Dataset(folder, description, np.asarray(np.load(folder / "samples.npy", mmap_mode="r")))
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, ValidationError) as error:
        raise InputError(f"{folder}: not a whole prepared folder ({error}). {fix}") from error


def write_dataset(
    folder: Path, description: Description, table: np.ndarray, names: list[str], packs: list[Path]
) -> Dataset:
    """Packs are hard links, so the folder costs little and can be copied on its own."""
    with locked(folder.with_name(".lock")):
        if not folder.exists():
            with new_folder(folder) as partial:
                for pack in packs:
                    try:
                        (partial / pack.name).hardlink_to(pack)
                    except OSError:  # a file system without links
                        shutil.copyfile(pack, partial / pack.name)
                np.save(partial / "samples.npy", table)
                (partial / "names.json").write_text(json.dumps(names))
                (partial / MARKER).write_text(description.model_dump_json())
    return open_dataset(folder)
