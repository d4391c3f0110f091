"""Arrays of images, streamed a few at a time: what NumPy, IDX and CIFAR files have in common."""

import gzip
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

import numpy as np

from jepaflow.tasks.data.images.pixels import Pictures, check_size, fixed_white, white_of

CHUNK_VALUES = 1 << 20
COLOUR_COUNTS = (1, 3, 4)
MAX_BANDS = 16  # of [H, W, C]: no stack has images so narrow and four times as tall


@dataclass(frozen=True)
class Stack:
    """`rows(n)` yields the array in C order, n values at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype
    rows: Callable[[int], Iterator[np.ndarray]]


def open_plain_or_gzipped(path: Path) -> IO[bytes]:
    """Goes by content: browsers unpack a download and keep its name."""
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if packed else path.open("rb")


def stream(file: IO[bytes], dtype: np.dtype, total: int, step: int) -> Iterator[np.ndarray]:
    for start in range(0, total, step):
        size = min(step, total - start) * dtype.itemsize
        content = file.read(size)
        if len(content) < size:
            raise ValueError("truncated")
        yield np.frombuffer(content, dtype)


def in_memory(array: np.ndarray) -> Stack:
    def rows(step: int) -> Iterator[np.ndarray]:
        stride = max(1, step // math.prod(array.shape[1:]))
        return (array[start : start + stride].ravel() for start in range(0, len(array), stride))

    return Stack(array.shape, array.dtype, rows)


def pictures_of(stack: Stack, *, grey: bool = False) -> Pictures:
    """With `grey`, [3, H, W] is three images; without, it is one in colour."""
    shape, first = _four_axes(stack.shape, grey)
    count, (height, width, channels) = shape[0], (*shape[2:], shape[1]) if first else shape[1:]
    check_size(height, width, channels)
    white = fixed_white(stack.dtype)
    if count == 0:
        raise ValueError("it holds no images")
    values = height * width * channels

    def raw() -> Iterator[np.ndarray]:
        for flat in stack.rows(max(1, CHUNK_VALUES // values) * values):
            chunk = flat.reshape(-1, *shape[1:])
            yield chunk.transpose(0, 2, 3, 1) if first else chunk

    kept = channels
    if channels == 4:  # the last is no band if it is opaque throughout
        ranges = np.array([(chunk.min(), chunk.max(), chunk[..., -1].min()) for chunk in raw()], np.float64)
        kept -= bool(ranges[:, 2].min() == white_of(stack.dtype, ranges[:, 0].min(), ranges[:, 1].max()))
    return Pictures(count, height, width, kept, stack.dtype, white, lambda: (chunk[..., :kept] for chunk in raw()))


def _four_axes(shape: tuple[int, ...], grey: bool) -> tuple[tuple[int, ...], bool]:
    """The shape as a stack of images with channels, and whether those come first."""
    match shape:
        case (_, _):
            return (1, *shape, 1), False
        case (_, _, channels) if channels in COLOUR_COUNTS:
            return (1, *shape), False
        case (height, width, bands) if not grey and bands <= min(MAX_BANDS, height // 4, width // 4):
            return (1, *shape), False
        case (3, _, _) if not grey:
            return (1, *shape), True
        case (_, _, _):
            return (*shape, 1), False
        case (_, first, middle, last):
            if (first in COLOUR_COUNTS) != (last in COLOUR_COUNTS):
                return shape, first in COLOUR_COUNTS
            if (first == middle) != (middle == last):
                return shape, middle == last
            if first != last:
                return shape, first < last
            raise ValueError(f"the shape {shape} does not tell which axis holds the channels")
    raise ValueError(f"the shape {shape} is not that of images: [N, H, W], [N, H, W, C] or [N, C, H, W]")


def label_columns(labels: np.ndarray) -> dict[str, np.ndarray]:
    """[N] and [N, 1] are one label, a one-hot [N, K] is its class, and any other [N, K] is K labels."""
    columns = labels.reshape(len(labels), -1)
    if columns.shape[1] == 1:
        return {"label": columns[:, 0]}
    if columns.dtype.kind in "biuf" and np.isin(columns, (0, 1)).all() and (columns.sum(1) == 1).all():
        return {"label": columns.argmax(1)}
    return {f"label_{index}": column for index, column in enumerate(columns.T)}
