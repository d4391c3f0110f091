"""Ordinary image files, through Pillow: upright, without transparency, and the first frame of several."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from jepaflow.tasks.data.images.pixels import MAX_PIXELS, Openable, Pictures, fixed_white, on_background

# Pillow goes by content, not by extension. These leave out the formats for which it starts other programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "AVIF", "PPM", "TIFF", "JPEG2000", "TGA")
DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B")
PNG_DEPTH_BYTE = 24
HEIC = rb"....ftyp(he[iv]|m[is]f1)"
OTHER_FORMATS = {
    HEIC: "damaged HEIC",
    rb".{128}DICM": "DICOM, whose name must end in .dcm or have no extension",
    rb"PK\x03\x04|\x1f\x8b": "an archive, which must be unpacked first",
    rb"version https://git-lfs": "a pointer of Git LFS: run git lfs pull",
    rb"(?i)\s*<(!doctype )?html": "a web page, as a failed download leaves",
}


def read(path: Openable) -> Pictures:
    with _opened(path) as image:
        grey = image.mode in ("1", "L", "LA", *DEEP_MODES) or _has_grey_palette(image)
        deep_png = image.format == "PNG" and _png_depth(path) == 16
        sixteen_bits = deep_png or image.mode.startswith("I;") or (image.mode, image.format) == ("I", "PPM")
        dtype = np.dtype("u2" if sixteen_bits else {"I": "i4", "F": "f4"}.get(image.mode, "u1"))
        width, height = image.size

    def chunks() -> Iterator[np.ndarray]:
        with _opened(path) as image:
            if deep_png and image.mode not in DEEP_MODES:
                pixels = upright(_deep_colour_png(path), image.getexif().get(0x0112, 1))
            else:
                ImageOps.exif_transpose(image, in_place=True)
                pixels = _pixels(image)
        yield np.atleast_3d(pixels.astype(dtype, copy=False))[None]

    return Pictures(1, height, width, 1 if grey else 3, dtype, fixed_white(dtype), chunks)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Undo an EXIF or TIFF orientation on [H, W, C]."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


@contextmanager
def _opened(path: Openable) -> Iterator[Image.Image]:
    """Given a name, Pillow maps the file into memory, and then scrambles a TIFF that lies on its side."""
    with path.open("rb") as file:
        try:
            yield Image.open(file, formats=_formats(file.read(32)))
        except Image.DecompressionBombError:
            raise ValueError(f"it is past the limit of {MAX_PIXELS:,} pixels") from None
        except UnidentifiedImageError:
            file.seek(0)
            raise ValueError(_what_it_is(file.read(132))) from None


def _formats(head: bytes) -> tuple[str, ...]:
    if not re.match(HEIC, head, re.DOTALL) or b"avif" in head:
        return FORMATS
    medical_module("pillow_heif", "HEIC").register_heif_opener()
    return ("HEIF",)


def medical_module(name: str, what: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(
            f"{what} needs {name}, from jepaflow[medical]: pip install '.[medical]' in the clone"
        ) from None


def _what_it_is(head: bytes) -> str:
    known = (what for mark, what in OTHER_FORMATS.items() if re.match(mark, head, re.DOTALL))
    return next(known, "no known image format") if head else "empty"


def _has_grey_palette(image: Image.Image) -> bool:
    if image.mode not in ("P", "PA") or image.palette is None or image.palette.rawmode not in (None, "RGB"):
        return False
    colours = bytes(image.palette.palette)
    return colours[0::3] == colours[1::3] == colours[2::3]


def _png_depth(path: Openable) -> int:
    with path.open("rb") as file:
        return file.read(PNG_DEPTH_BYTE + 1)[PNG_DEPTH_BYTE]


def _deep_colour_png(path: Openable) -> np.ndarray:
    import imagecodecs  # Pillow would keep only the high byte

    with path.open("rb") as file:
        pixels = imagecodecs.png_decode(file.read())
    return on_background(pixels) if pixels.shape[2] in (2, 4) else pixels


def _pixels(image: Image.Image) -> np.ndarray:
    if image.mode in DEEP_MODES:
        return np.asarray(image)
    if image.has_transparency_data:
        return on_background(np.asarray(image.convert("RGBA")))
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))
