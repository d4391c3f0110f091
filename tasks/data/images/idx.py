"""MNIST's IDX format, plain or gzipped: two zero bytes, a type, the number of axes, their sizes, the values."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jepaflow.tasks.data.images.pixels import Pictures
from jepaflow.tasks.data.images.stacks import CHUNK_VALUES, Stack, open_plain_or_gzipped, pictures_of, stream

DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read(path: Path) -> Pictures:
    return pictures_of(_stack(path), grey=True)


def labels(path: Path) -> dict[str, np.ndarray]:
    """`train-labels-idx1-ubyte` beside `train-images-idx3-ubyte`, either of them gzipped or not."""
    name = re.sub(r"idx[34]", "idx1", path.name.replace("images", "labels")).removesuffix(".gz")
    for beside in (path.with_name(name), path.with_name(f"{name}.gz")):
        if beside != path and beside.is_file():
            return {"label": read_array(beside).ravel()}
    return {}


def read_array(path: Path) -> np.ndarray:
    """The whole file, as it is stored."""
    stack = _stack(path)
    return np.concatenate([np.empty(0, stack.dtype), *stack.rows(CHUNK_VALUES)]).reshape(stack.shape)


def _stack(path: Path) -> Stack:
    with open_plain_or_gzipped(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in DTYPES or not 1 <= magic[3] <= 4:
            raise ValueError("it has no IDX header")
        shape = tuple(int(size) for size in next(stream(file, np.dtype(">u4"), magic[3], magic[3])))
    dtype = np.dtype(DTYPES[magic[2]])

    def rows(step: int) -> Iterator[np.ndarray]:
        with open_plain_or_gzipped(path) as file:
            file.seek(4 + 4 * len(shape))
            yield from stream(file, dtype, math.prod(shape), step)
            if file.read(1):
                raise ValueError(f"it is longer than the shape in its header, {shape}")

    return Stack(shape, dtype, rows)
