"""NumPy's `.npy` and `.npz`, streamed even when compressed, and never unpickled."""

import math
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from jepaflow.configs.support.text import listed
from jepaflow.tasks.data.images.pixels import Pictures
from jepaflow.tasks.data.images.stacks import Stack, in_memory, label_columns, pictures_of, stream

# `images`, MedMNIST's `train_images`, Keras's `x_train`
IMAGES_KEY = re.compile(r"((?:train|val|test)_)?(images|x)(_(?:train|val|test))?", re.IGNORECASE)
MAX_FORTRAN_BYTES = 2 << 30  # such an array cannot be streamed by image


def read(path: Path) -> Iterator[Pictures]:
    if not zipfile.is_zipfile(path):
        yield pictures_of(_stack(lambda: path.open("rb")))
    else:
        yield from (pictures_of(_stack(partial(_member, path, key))) for key in _image_keys(path))


def labels(path: Path) -> dict[str, np.ndarray]:
    """`labels` beside `images` (or `y` beside `x`) in an archive, or `labels.npy` beside `images.npy`."""
    if not zipfile.is_zipfile(path):
        beside = path.with_name(path.name.replace("images", "labels"))
        return label_columns(np.load(beside, allow_pickle=False)) if beside != path and beside.is_file() else {}
    with np.load(path, allow_pickle=False) as archive:
        keys = {key.lower(): key for key in archive.files}
        wanted = [key.lower().replace("images", "labels").replace("x", "y") for key in _image_keys(path)]
        if len(keys) == 1 or not all(key in keys for key in wanted):
            return {}
        return label_columns(np.concatenate([archive[keys[key]] for key in wanted]))


def _image_keys(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
    found = keys if len(keys) == 1 else [key for key in keys if IMAGES_KEY.fullmatch(key)]
    if not found:
        raise ValueError(f"it has no array called `images`, only {listed(keys) or 'none'}")
    return found


@contextmanager
def _member(path: Path, key: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as file:
        yield file


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    first = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(file)


def _stack(opened: Callable[[], AbstractContextManager[IO[bytes]]]) -> Stack:
    with opened() as file:
        shape, fortran, dtype = _header(file)
    if fortran and not dtype.hasobject:
        if math.prod(shape) * dtype.itemsize > MAX_FORTRAN_BYTES:
            raise ValueError("it is in Fortran order and over 2 GiB; save np.ascontiguousarray of it")
        with opened() as file:
            return in_memory(np.lib.format.read_array(file, allow_pickle=False))

    def rows(step: int) -> Iterator[np.ndarray]:
        with opened() as file:
            _header(file)
            yield from stream(file, dtype, math.prod(shape), step)

    return Stack(shape, dtype, rows)
