"""TIFF through tifffile, since Pillow cuts 16-bit colour to 8 bits and reads no more than four channels."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tifffile

from jepaflow.tasks.data.images import picture
from jepaflow.tasks.data.images.pixels import Pictures, as_whole, check_size, fixed_white, white_of

MAX_STACK_VALUES = 1_000_000_000  # a stack is decoded whole
MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PLAIN = (tifffile.PHOTOMETRIC.MINISWHITE, tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
ALPHA = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)


def read(path: Path) -> Pictures:
    """Each page of a stack is an image, unless the file says that its pages are channels."""
    with path.open("rb") as file:
        if file.read(4) not in MAGIC:
            return picture.read(path)
    with tifffile.TiffFile(path) as tiff:
        if not tiff.series:
            raise ValueError("truncated, or without a page")
        series = tiff.series[0]
        page = series.keyframe
        if page.photometric not in PLAIN:  # palettes, CMYK and YCbCr
            return picture.read(path)
        # Pages that were written one by one are a series each. Those of another shape are previews.
        alike = [at for at, one in enumerate(tiff.series) if (one.shape, one.dtype) == (series.shape, series.dtype)]
        axes, sizes, dtype = series.axes, dict(zip(series.axes, series.shape, strict=True)), series.dtype
        opacity = len(page.extrasamples) == 1 and page.extrasamples[0] in ALPHA
        premultiplied = opacity and page.extrasamples[0] == tifffile.EXTRASAMPLE.ASSOCALPHA
        inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        orientation, bits = int(page.tags.valueof("Orientation", 1)), page.bitspersample
    height, width, channels = sizes["Y"], sizes["X"], sizes.get("C", 1) * sizes.get("S", 1)
    check_size(height, width, channels)
    count = len(alike) * math.prod(size for axis, size in sizes.items() if axis not in "YXCS")
    if count * height * width * channels > MAX_STACK_VALUES:
        raise ValueError(f"it is past the limit of {MAX_STACK_VALUES:,} values in one TIFF")

    def stacks() -> Iterator[np.ndarray]:
        last = [axes.index(axis) for axis in "YXCS" if axis in axes]
        with tifffile.TiffFile(path) as tiff:
            for stack in (tiff.asarray(series=at, maxworkers=1) for at in alike):
                yield np.moveaxis(stack, last, range(-len(last), 0)).reshape(-1, height, width, channels)

    white, guessed = 2**bits - 1, False
    if dtype.kind not in "bu" or bits > 16:
        ranges = np.array([(stack.min(), stack.max()) for stack in stacks()])
        white, guessed = white_of(dtype, ranges.min(), ranges.max()), not fixed_white(dtype) and bool(ranges.any())

    def chunks() -> Iterator[np.ndarray]:
        for page in (page for stack in stacks() for page in stack):
            pixels = picture.upright(as_whole(page, white), orientation)
            pixels = ~pixels if inverted else pixels
            yield (_straight(pixels) if premultiplied else pixels)[None]

    return Pictures(count, height, width, channels, bits != 8, chunks, opacity, white * guessed)


def _straight(pixels: np.ndarray) -> np.ndarray:
    """Colours as they were before they were multiplied by the opacity."""
    white, alpha = np.iinfo(pixels.dtype).max, pixels[..., -1:]
    colour = np.rint(np.minimum(pixels[..., :-1] * np.float32(white) / np.maximum(alpha, 1), white))
    return np.concatenate([colour.astype(pixels.dtype), alpha], -1)
