"""TIFF through tifffile, since Pillow cuts 16-bit colour to 8 bits and reads no more than four channels."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

import numpy as np
import tifffile

from jepaflow.tasks.data.images import picture
from jepaflow.tasks.data.images.pixels import MAX_PIXELS, Openable, Pictures, fixed_white

MAX_STACK_VALUES = 1_000_000_000  # a stack is decoded whole
READ_BYTES = 16 << 20
MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PLAIN = (tifffile.PHOTOMETRIC.MINISWHITE, tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
YCBCR_JPEG = (tifffile.PHOTOMETRIC.YCBCR, tifffile.COMPRESSION.JPEG)  # tifffile gives it as RGB
ALPHA = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)


def read(path: Openable) -> Pictures:
    """Each page of a stack is an image, unless the file says that its pages are channels."""
    with path.open("rb") as file:
        if file.read(4) not in MAGIC:
            return picture.read(path)
    with _opened(path) as tiff:
        if not tiff.series:
            raise ValueError("truncated, or without a page")
        series = tiff.series[0]
        page = series.keyframe
        slide = page.is_tiled and (page.photometric, page.compression) == YCBCR_JPEG
        if page.photometric not in PLAIN and not slide:  # palettes, CMYK and other YCbCr
            return picture.read(path)
        # Pages that were written one by one are a series each. Those of another shape are previews.
        alike = [at for at, one in enumerate(tiff.series) if (one.shape, one.dtype) == (series.shape, series.dtype)]
        axes, sizes, dtype = series.axes, dict(zip(series.axes, series.shape, strict=True)), series.dtype
        opacity = len(page.extrasamples) == 1 and page.extrasamples[0] in ALPHA
        premultiplied = opacity and page.extrasamples[0] == tifffile.EXTRASAMPLE.ASSOCALPHA
        inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        orientation, bits = int(page.tags.valueof("Orientation", 1)), page.bitspersample
        in_segments = len(alike) == 1 and axes in ("YX", "YXS") and orientation == 1
        rows = min(sizes["Y"], page.tilelength or page.rowsperstrip)
    height, width, channels = sizes["Y"], sizes["X"], sizes.get("C", 1) * sizes.get("S", 1)
    count = len(alike) * math.prod(size for axis, size in sizes.items() if axis not in "YXCS")
    if count > 1 and count * height * width * channels > MAX_STACK_VALUES:
        raise ValueError(f"it is past the limit of {MAX_STACK_VALUES:,} values in one TIFF")

    def chunks() -> Iterator[np.ndarray]:
        last = [axes.index(axis) for axis in "YXCS" if axis in axes]
        with _opened(path) as tiff:
            for stack in (tiff.asarray(series=at, maxworkers=1) for at in alike):
                for one in np.moveaxis(stack, last, range(-len(last), 0)).reshape(-1, height, width, channels):
                    yield picture.upright(one, orientation)[None]

    def strips() -> Iterator[np.ndarray]:
        with _opened(path) as tiff:
            segments = tiff.series[0].keyframe.segments(maxworkers=1, buffersize=READ_BYTES)
            for top, across in groupby(segments, lambda segment: segment[1][2]):
                strip = np.zeros((min(rows, height - top), width, channels), dtype)
                for pixels, (_, _, _, left, _), _ in across:
                    if pixels is not None:  # a slide leaves out tiles that were not scanned
                        strip[:, left : left + pixels.shape[2]] = pixels[0, : len(strip), : width - left]
                yield strip

    white = 2**bits - 1 if dtype.kind in "bu" and bits <= 16 else fixed_white(dtype)
    streamed = in_segments and rows * width <= MAX_PIXELS
    return Pictures(
        count,
        height,
        width,
        channels,
        dtype,
        white,
        chunks,
        opacity,
        premultiplied,
        inverted,
        strips if streamed else None,
    )


@contextmanager
def _opened(path: Openable) -> Iterator[tifffile.TiffFile]:
    with path.open("rb") as file, tifffile.TiffFile(file) as tiff:
        yield tiff
