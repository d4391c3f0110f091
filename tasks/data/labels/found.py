"""A source's decoded samples, as labels and groups see them."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from jepaflow.configs.data import TableConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.files.dialect import heading_key
from jepaflow.tasks.data.files.listing import File, as_text, suffix_of
from jepaflow.tasks.data.files.parallel import Unreadable, attempt
from jepaflow.tasks.data.images.formats import is_shard, shard_columns
from jepaflow.tasks.data.images.shards import NAME_COLUMN
from jepaflow.tasks.data.labels.label_files import TABLE_SUFFIXES
from jepaflow.tasks.data.labels.matching import Names
from jepaflow.tasks.data.labels.tables import (
    FILE_COLUMN,
    ID_HEADING,
    Table,
    as_cells,
    files_by_name,
    is_pattern,
    joined_tables,
    read_table,
)


@dataclass(frozen=True)
class Found:
    """`counts` is each file's number of samples. The other arrays have a value a sample, file by file.

    `names` are the distinct names, and `name_of` each sample's place among them: a record's windows share one.
    `others` are the source's files that hold no samples, and `unfinished` those that are still being written.
    `grouping` says what the origins are, such as patients, where samples share them.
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
    grouping: str | None = None

    @cached_property
    def index(self) -> Names:
        above = {as_text(part) for file in self.files for part in file.path.parts[: -1 - file.name.count("/")][-1:]}
        return Names(self.names, prefixes=self.start_seconds is not None, above=above)

    @property
    def named(self) -> str:
        """What a name stands for."""
        return "image" if self.start_seconds is None else "record"

    def table(self, config: TableConfig) -> Table:
        """A path that names the source's own shards stands for the columns beside their images."""
        shards = [file for file in self.shards if fnmatch(str(file.path), config.path) or str(file.path) == config.path]
        if shards:
            return self.shard_table(shards)
        if is_pattern(config.path):
            files = files_by_name(config.path, self.unfinished)
            tables = {name: read_table(path, config.header, encoding=config.encoding) for name, path in files.items()}
            return joined_tables(
                config.path, {name: self._from_its_folder(it, config.id) for name, it in tables.items()}
            )
        table = read_table(Path(config.path), config.header, self.index.__contains__, config.encoding)
        return self._from_its_folder(table, config.id)

    @cached_property
    def shards(self) -> list[File]:
        return [file for file in self.files if is_shard(file.path)]

    def shard_table(self, shards: Sequence[File]) -> Table:
        tables = {}
        for file in shards:
            columns = attempt(partial(shard_columns, file.path))
            if isinstance(columns, Unreadable):
                raise InputError(
                    f"{file.path}: its labels cannot be read ({columns}). Mend them, or set data.labels: none."
                )
            columns[NAME_COLUMN] = [file.name + name for name in columns[NAME_COLUMN]]
            tables[file.name] = Table(str(file.path), as_cells(columns), ())
        table = joined_tables("the shards" if shards[1:] else str(shards[0].path), tables)
        del table.columns[FILE_COLUMN]
        return table

    @cached_property
    def _folders(self) -> dict[Path, str]:
        return {
            file.path: file.name.rpartition("/")[0] for file in self.others if suffix_of(file.path) in TABLE_SUFFIXES
        }

    def _from_its_folder(self, table: Table, id_column: str | None) -> Table:
        """In `train/metadata.csv`, `0.png` is `train/0.png` if there is one."""
        if not (folder := self._folders.get(Path(table.path))) or self.start_seconds is not None:
            return table

        def named(cell: str) -> str:
            path = posixpath.normpath(folder + "/" + cell.replace("\\", "/"))
            places = self.index.find(path)[1] if cell else ()
            return path if places and self.names[places[0]].count("/") == path.count("/") else cell

        headings = (
            [table.find(id_column)]
            if id_column
            else [it for it in table.columns if ID_HEADING.fullmatch(heading_key(it))]
        )
        return replace(
            table, columns=table.columns | {it: list(map(named, table.columns[it])) for it in headings if it}
        )
