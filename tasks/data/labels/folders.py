"""Labels that need no table: the folders that files lie in, or the labels stored with an array."""

from collections import Counter
from functools import partial

import numpy as np

from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.files.parallel import Unreadable, attempt
from jepaflow.tasks.data.labels.found import Found
from jepaflow.tasks.data.labels.split_folders import without_splits
from jepaflow.tasks.data.labels.table_labels import as_column
from jepaflow.tasks.data.labels.targets import Column, categories, one_spelling, respelled_note
from jepaflow.tasks.data.modality import Modality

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
