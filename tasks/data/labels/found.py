"""A source's decoded samples, as labels and groups see them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from jepaflow.configs.data import TableConfig
from jepaflow.tasks.data.files.listing import File, as_text
from jepaflow.tasks.data.labels.matching import Names
from jepaflow.tasks.data.labels.tables import Table, is_pattern, read_table, read_tables


@dataclass(frozen=True)
class Found:
    """`counts` is each file's number of samples. The other arrays have a value a sample, file by file.

    `names` are the distinct names, and `name_of` each sample's place among them: a record's windows share one.
    `others` are the source's files that hold no samples, and `unfinished` those that are still being written.
    """

    files: list[File]
    counts: np.ndarray
    names: list[str]
    name_of: np.ndarray
    trainable: np.ndarray
    origins: np.ndarray
    start_seconds: np.ndarray | None
    window_seconds: float
    others: list[File]
    unfinished: frozenset[Path] = frozenset()

    @cached_property
    def index(self) -> Names:
        above = {as_text(part) for file in self.files for part in file.path.parts[: -1 - file.name.count("/")][-1:]}
        return Names(self.names, prefixes=self.start_seconds is not None, above=above)

    @property
    def named(self) -> str:
        """What a name stands for."""
        return "image" if self.start_seconds is None else "record"

    def table(self, config: TableConfig) -> Table:
        if is_pattern(config.path):
            return read_tables(config.path, config.header, self.unfinished, config.encoding)
        return read_table(Path(config.path), config.header, self.index.__contains__, config.encoding)
