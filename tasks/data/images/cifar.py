"""CIFAR's binary files: each row is one label byte (CIFAR-100: two), then a 3×32×32 image."""

from pathlib import Path

import numpy as np

from jepaflow.tasks.data.files.dialect import clean, open_text
from jepaflow.tasks.data.images.pixels import Pictures
from jepaflow.tasks.data.images.stacks import in_memory, pictures_of

IMAGE_BYTES = 3 * 32 * 32
# By the number of label bytes: each label's name, and the file beside the data that names its classes.
LABELS = {
    1: {"label": "batches.meta.txt"},
    2: {"coarse_label": "coarse_label_names.txt", "label": "fine_label_names.txt"},
}


def read(path: Path) -> Pictures:
    return pictures_of(in_memory(_rows(path)[:, -IMAGE_BYTES:].reshape(-1, 3, 32, 32)))


def labels(path: Path) -> dict[str, np.ndarray]:
    rows, found = _rows(path), {}
    for column, (label, names_file) in enumerate(LABELS[rows.shape[1] - IMAGE_BYTES].items()):
        codes, beside = np.array(rows[:, column]), path.with_name(names_file)
        names = np.array(_class_names(beside) if beside.is_file() else [])
        found[label] = names[codes] if len(names) > codes.max() else codes
    return dict(reversed(found.items()))  # the fine label first: it is the one that CIFAR-100 is known by


def _class_names(path: Path) -> list[str]:
    with open_text(path) as file:
        return list(filter(None, map(clean, file)))


def _rows(path: Path) -> np.ndarray:
    size = path.stat().st_size
    for label_bytes in LABELS:
        if size and size % (IMAGE_BYTES + label_bytes) == 0:
            return np.memmap(path, np.uint8, "r").reshape(-1, IMAGE_BYTES + label_bytes)
    raise ValueError("its size fits neither CIFAR-10's rows nor CIFAR-100's")
