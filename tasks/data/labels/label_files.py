"""Which of a source's files give labels or groups rather than samples, known before any of them is read."""

import re
from collections.abc import Iterable
from pathlib import Path

from jepaflow.configs.data import LABEL_WORDS, LabelsConfig, SourceConfig, TableConfig
from jepaflow.tasks.data.files.listing import File, suffix_of
from jepaflow.tasks.data.labels.tables import files_by_name, is_pattern

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")
LABELS_NAME = re.compile(r"label", re.IGNORECASE)
# What lies beside an array: `labels.npy`, IDX labels, and CIFAR's class names.
STORED_LABELS = re.compile(r".*labels.*(\.npy|ubyte|\.idx1?)(\.gz)?|.*(\.meta|_label_names)\.txt", re.IGNORECASE)


def labels_of(config: SourceConfig) -> LabelsConfig | None:
    """The labels' table or folder, where the config names one."""
    if isinstance(config.labels, str):
        return None if config.labels in LABEL_WORDS else LabelsConfig(path=config.labels)
    return config.labels


def shared_label_files(config: SourceConfig, files: Iterable[File], others: Iterable[File]) -> list[Path]:
    """Those that may be about any sample: the tables that the config names, and what `labels: auto` looks at."""
    found = [Path(path) for path in named_tables(config) if not is_pattern(path) and Path(path).is_file()]
    beside = [file.path for file in others]
    if config.labels == "auto":
        beside += [file.path for file in files if LABELS_NAME.search(file.path.name)]  # a recording may be a CSV too
        found += [path for path in beside if suffix_of(path) in TABLE_SUFFIXES]
    return sorted({*found, *(path for path in beside if STORED_LABELS.fullmatch(path.name))})


def record_label_files(config: SourceConfig) -> dict[Path, str]:
    """Those that are about one record each, with its name."""
    patterns = filter(is_pattern, named_tables(config))
    return {path: name for pattern in patterns for name, path in files_by_name(pattern).items()}


def named_tables(config: SourceConfig) -> dict[str, str | None]:
    """The path of each table that the config names, and its encoding if that is given."""
    return {it.path: it.encoding for it in (labels_of(config), config.group) if isinstance(it, TableConfig)}
