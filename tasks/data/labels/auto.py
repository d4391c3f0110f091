"""Which table `labels: auto` takes, and whether it or the subfolders are meant."""

import re
from collections.abc import Sequence
from pathlib import Path

from jepaflow.configs.data import LabelsConfig, SourceConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import listed
from jepaflow.tasks.data.files.dialect import heading_key
from jepaflow.tasks.data.files.listing import File, split_word, suffix_of
from jepaflow.tasks.data.labels.found import Found
from jepaflow.tasks.data.labels.label_files import LABELS_NAME, TABLE_SUFFIXES
from jepaflow.tasks.data.labels.matching import ROWS_TRIED, names_folders, names_found
from jepaflow.tasks.data.labels.table_labels import CLASS_HEADING
from jepaflow.tasks.data.labels.tables import FILE_COLUMN, Table, joined_tables

SUBJECTS_NAME = re.compile(r"subject|patient|group", re.IGNORECASE)
METADATA = re.compile(r"metadata\.(csv|jsonl|parquet)", re.IGNORECASE)  # Hugging Face's, in any folder
MAX_TABLES_TRIED = 8  # among more than this, none is the obvious one
PERSON = r"patient|pat|pt|p|subject|subj?|participant|case|study|series|exam|scan|slide|specimen|sample"
BATCH = r"session|visit|batch|part|chunk|shard|images?|imgs?|site|folder|dir|day|run|video|plate|well|id"
# A numbered patient or batch, or a long number, date or hash after at most three letters.
NO_CLASS = re.compile(
    rf"(.*[-_ ])?({PERSON}|{BATCH})[-_ ]?\d+\w?|[a-z]{{0,3}}[-_]?(?=(.*\d){{4}})[-_.\da-f]+|.*[-_]\d{{4,}}",
    re.IGNORECASE,
)


def are_no_classes(folders: Sequence[str]) -> bool:
    return bool(folders) and all(map(NO_CLASS.fullmatch, folders))


def obvious_table(found: Found, config: SourceConfig, notes: list[str], *, rival: bool) -> Table | None:
    """The one table that names our samples. Against `rival` labels, it must have `label` in its name or, as
    Hugging Face's metadata, among its headings."""
    tables = [file for file in found.others if suffix_of(file.path) in TABLE_SUFFIXES]
    named = [file for file in tables if LABELS_NAME.search(file.path.name)]
    metadata = [file for file in tables if METADATA.fullmatch(file.path.name)]
    column = config.group if isinstance(config.group, str) else None
    rest = [file for file in tables if column or not SUBJECTS_NAME.search(file.path.name)]
    table = _fitting(named, found, notes, notes)
    if not table and found.shards and len((own := found.shard_table(found.shards)).columns) > 1:
        table = own
    if named or table:
        return table
    table = _fitting(metadata, found, notes, notes) or _fitting(rest, found, [] if rival else notes, [])
    if not table or not rival or (column and table.find(column)):
        return table
    if metadata and any(CLASS_HEADING.fullmatch(heading_key(heading)) for heading in table.columns):
        return table
    notes.append(
        f"Labels: {Path(table.path).name} names the images too, and is not used. To use it, set data.labels to it"
    )
    return None


def _fitting(files: list[File], found: Found, notes: list[str], failures: list[str]) -> Table | None:
    """Several are parts of one table if each is a folder's metadata, or is called like a split."""
    by_folder = all(METADATA.fullmatch(file.path.name) for file in files)
    if len(files) > MAX_TABLES_TRIED and not by_folder:
        return None
    tables = {file.name: table for file in files if (table := _naming_samples(file, found, failures))}
    if len(tables) < 2:
        return next(iter(tables.values()), None)
    if by_folder or all(split_word(Path(name).stem) for name in tables):
        table = joined_tables(listed(dict.fromkeys(Path(name).name for name in tables)), tables)
        del table.columns[FILE_COLUMN]
        return table
    notes.append(
        f"Labels: no table is used, since several fit ({listed(tables)}). "
        "Set data.labels to one, or with a * to all that belong together"
    )
    return None


def _naming_samples(file: File, found: Found, notes: list[str]) -> Table | None:
    try:
        table = found.table(LabelsConfig(path=str(file.path)))
    except InputError as error:
        notes.append(f"Labels: not taken from {error}")
        return None
    counts = names_found(table, found.index)
    if not LABELS_NAME.search(file.path.name):  # any table has numbers that happen to be some file's name
        counts = {it: count for it, count in counts.items() if 2 * count > min(len(table.columns[it]), ROWS_TRIED)}
    if any(counts.values()) or (found.grouping and names_folders(table, found.index.by_folder())):
        return table
    notes.append(f"Labels: not taken from {file.name}, since no row names any of the samples")
    return None
