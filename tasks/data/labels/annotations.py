"""A source's labels and groups: from folders, arrays or a table, and what `labels: auto` picks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from jepaflow.configs.data import LabelsConfig, SourceConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import counted, listed
from jepaflow.tasks.data.files.listing import without_splits
from jepaflow.tasks.data.files.parallel import Unreadable, attempt
from jepaflow.tasks.data.labels.auto import are_no_classes, obvious_table
from jepaflow.tasks.data.labels.found import Found
from jepaflow.tasks.data.labels.groups import Groups, groups_of
from jepaflow.tasks.data.labels.label_files import labels_of
from jepaflow.tasks.data.labels.matching import match_rows
from jepaflow.tasks.data.labels.suggested import as_one_table, labels_only, reasons_of
from jepaflow.tasks.data.labels.table_labels import as_column, table_labels
from jepaflow.tasks.data.labels.targets import Column, categories, one_spelling, respelled_note
from jepaflow.tasks.data.modality import Modality
from jepaflow.tasks.data.partition import GROUP_PREFIX

FROM_FOLDERS = "Labels: the subfolders"


@dataclass(frozen=True)
class Annotations:
    """`tables` are the files that were read for labels or groups, and `guessed` their detected encodings.

    `reasons` says why `suggest` picked each sample, if the table tells.
    """

    labels: dict[str, Column]
    groups: Groups
    notes: list[str]
    tables: frozenset[Path]
    guessed: dict[Path, str]
    reasons: np.ndarray | None = None


def annotate(found: Found, config: SourceConfig, modality: Modality) -> Annotations:
    settings = labels_of(config)
    labels, notes = _without_a_table(found, config, modality)
    folders = (labels["label"].classes or ()) if notes and notes[0].startswith(FROM_FOLDERS) else ()
    doubtful = config.labels == "auto" and are_no_classes(folders)
    table = as_one_table(found.table(settings)) if settings and not Path(settings.path).is_dir() else None
    if config.labels == "auto" and (table := obvious_table(found, config, notes, rival=bool(labels) and not doubtful)):
        settings = LabelsConfig(path=table.path)
    if doubtful:
        notes.append(
            f"Labels: the subfolders ({listed(folders, 3)}) do not look like classes. If they are patients or "
            "batches, set data.labels: none, and data.group to a pattern for them"
        )
    matched = (table, match_rows(table, settings.id, found.index, "data.labels")) if table and settings else None
    if config.group:
        groups = groups_of(config.group, found, matched)
    elif found.grouping:
        count = len(np.unique(found.origins))
        note = f"Groups: {count:,} among {counted(len(found.origins), 'image')}, by {found.grouping}"
        groups = Groups(found.origins, GROUP_PREFIX + found.grouping, [f"{note}. For others, set data.group"])
    else:
        assumed = "Subjects: each record is taken for one subject. If some share a patient, set data.group"
        groups = Groups(found.origins, modality.origin, [] if found.start_seconds is None else [assumed])
    reasons = None
    if matched and settings:
        try:
            plain, timed = labels_only(matched[0], settings, found)
            labels, remarks = table_labels(plain, matched[1], timed, found, groups.column)
            reasons = reasons_of(*matched, settings, found)
            notes = [f"Labels: from {Path(settings.path).name}; {matched[1].note}", *remarks]
            notes += [_folders_passed_over(folders, grouped=bool(config.group or found.grouping))] if folders else []
        except InputError as error:
            if config.labels != "auto":
                raise
            notes.append(f"Labels: not taken from {error}")
    tables = list(filter(None, (groups.table, table)))
    files = frozenset(path for each in tables for path in each.files)
    guessed = {path: encoding for each in tables for path, encoding in each.guessed.items()}
    return Annotations(labels, groups, [*groups.notes, *(notes or ["Labels: none"])], files, guessed, reasons)


def _folders_passed_over(folders: Sequence[str], *, grouped: bool) -> str:
    note = f"Labels: the subfolders ({listed(folders, 3)}) are not used; to use them, set data.labels: folders"
    return note + ". If they are patients, set data.group to a pattern for them" * (
        are_no_classes(folders) and not grouped
    )


def _without_a_table(found: Found, config: SourceConfig, modality: Modality) -> tuple[dict[str, Column], list[str]]:
    settings = labels_of(config)
    second = settings.path if settings and Path(settings.path).is_dir() else None
    if not second and config.labels not in ("auto", "folders"):
        return {}, []
    among = found.trainable[np.cumsum(found.counts) - 1] != bool(second)
    where = f" of {Path(second).name}, which is never trained on" if second else ""
    notes: list[str] = []
    if config.labels != "folders" and (stored := stored_labels(found, among, modality, notes)):
        return stored, [f"Labels: stored with the images{where}", *notes]
    column = folder_labels(found, among, notes)
    if config.labels == "auto":
        classes = len(column.classes or ()) if column else 0
        # One folder is no classification, and neither is a folder for each file.
        column = column if modality.folders_are_classes and 1 < classes < len(found.name_of) else None
        if column and found.grouping and _one_for_each(column.values, found.origins):
            return {}, [
                f"Labels: none, since each subfolder is one {found.grouping}. To use them, set data.labels: folders"
            ]
    elif column is None:
        raise InputError(
            f"data.labels: {second or 'the source'} has no subfolders to take classes from. "
            "Put each class in its own, or give a table."
        )
    return ({"label": column}, [FROM_FOLDERS + where, *notes]) if column else ({}, [])


def _one_for_each(classes: np.ndarray, origins: np.ndarray) -> bool:
    pairs = {*zip(np.nan_to_num(classes, nan=-1).tolist(), origins.tolist(), strict=True)}
    return len(pairs) == len({one for one, _ in pairs}) == len({origin for _, origin in pairs})


UNLABELLED_FOLDERS = frozenset({"unlabeled", "unlabelled", "unsorted"})


def folder_labels(found: Found, among: np.ndarray, notes: list[str]) -> Column | None:
    """The class is the outermost folder in which the files `among` differ; `train`, `val` and `test` do not count."""
    paths = [file.folders if use else () for file, use in zip(found.files, among, strict=True)]
    plain = without_splits({path for path in set(paths) if UNLABELLED_FOLDERS.isdisjoint(map(str.casefold, path))})
    paths = [plain.get(path, ()) for path in paths]
    levels = ({path[depth] for path in paths if len(path) > depth} for depth in range(max(map(len, paths))))
    depth = next((depth for depth, folders in enumerate(levels) if len(folders) > 1), 0)
    spelling = one_spelling(Counter(path[depth] for path in paths if len(path) > depth))
    notes += respelled_note(spelling, "the subfolders")
    column = categories([spelling[path[depth]] if len(path) > depth else None for path in paths])
    return Column(column.values.repeat(found.counts), column.classes) if column.classes else None


def stored_labels(found: Found, among: np.ndarray, modality: Modality, notes: list[str]) -> dict[str, Column]:
    cells: dict[str, list[str]] = {}
    starts = np.cumsum(found.counts) - found.counts
    for place in np.flatnonzero(among):
        path, start, count = found.files[place].path, starts[place], found.counts[place]
        stored = attempt(partial(modality.own_labels, path))
        if isinstance(stored, Unreadable):
            raise InputError(f"{path}: its labels cannot be read ({stored}). Mend them, or set data.labels: none.")
        for name, values in stored.items():
            if len(values) != count:
                raise InputError(
                    f"{path}: has {count:,} images and {len(values):,} labels. Mend that, or set data.labels: none."
                )
            if name not in cells:
                cells[name] = [""] * len(found.name_of)
            texts = values.astype(np.uint8) if values.dtype == bool else values
            cells[name][start : start + count] = texts.astype(str).tolist()
    return {name: as_column(name, _without_minus_one(texts), None, ".", notes) for name, texts in cells.items()}


def _without_minus_one(texts: list[str]) -> list[str]:
    """Among codes from 0 upward, -1 marks an image without a label, as in scikit-learn and STL-10."""
    distinct = set(texts) - {"", "-1"}
    if "0" in distinct and all(map(str.isdecimal, distinct)):
        return ["" if text == "-1" else text for text in texts]
    return texts
