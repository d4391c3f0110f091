"""TIFF through tifffile, since Pillow cuts 16-bit colour to 8 bits and reads no more than four channels."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tifffile

from jepaflow.tasks.data.pixels import Pictures, as_whole, on_white, white_of
from jepaflow.tasks.data.readers import picture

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
        series = tiff.series[0]
        page = series.keyframe
        if page.photometric not in PLAIN:  # palettes, CMYK and YCbCr
            return picture.read(path)
        axes, sizes = series.axes, dict(zip(series.axes, series.shape, strict=True))
        transparent = len(page.extrasamples) == 1 and page.extrasamples[0] in ALPHA
        inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        orientation, bits = int(page.tags.valueof("Orientation", 1)), page.bitspersample
    height, width, channels = sizes["Y"], sizes["X"], sizes.get("C", 1) * sizes.get("S", 1)
    count = int(np.prod([size for axis, size in sizes.items() if axis not in "YXCS"]))
    if count * height * width * channels > MAX_STACK_VALUES:
        raise ValueError(f"it is past the limit of {MAX_STACK_VALUES:,} values in one TIFF")

    def chunks() -> Iterator[np.ndarray]:
        stack = tifffile.imread(path, maxworkers=1)
        last = [axes.index(axis) for axis in "YXCS" if axis in axes]
        stack = np.moveaxis(stack, last, range(-len(last), 0)).reshape(count, height, width, channels)
        unsigned = stack.dtype.kind == "u" and bits <= 16
        white = 2**bits - 1 if unsigned else white_of(stack.dtype, stack.min(), stack.max())
        for page in stack:
            pixels = picture.upright(as_whole(page, white), orientation)
            pixels = ~pixels if inverted else pixels
            yield (on_white(pixels) if transparent else pixels)[None]

    return Pictures(count, height, width, channels - transparent, bits != 8, chunks)
