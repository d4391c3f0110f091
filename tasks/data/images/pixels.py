"""What every reader gives, and the steps from a file's values to a sample: [H, W, C] of uint8 or uint16, resized."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Literal, Protocol

import numpy as np
from PIL import Image

from jepaflow.configs.data import MAX_CHANNELS
from jepaflow.models.inputs import STRETCH, InputSpec, Resize
from jepaflow.tasks.data.cache.hashing import key_of

MAX_PIXELS = 80_000_000  # above any ordinary camera, and under the size at which Pillow suspects a bomb
MAX_VALUES = 4 * MAX_PIXELS
LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601
BYTE_STEP = 257  # 65535 / 255
ROUNDING = 1e-3  # how far arithmetic in float16 can carry a value past the end of its range
PALE = 0.9  # of white: a figure that is nowhere darker cannot be seen on white
Chunks = Callable[[], Iterator[np.ndarray]]


class Openable(Protocol):
    """A path, or a file within another."""

    def open(self, mode: Literal["rb"], /) -> IO[bytes]: ...


@dataclass(frozen=True)
class Pictures:
    """Images of one size, known from a header. `chunks` decodes them as [n, H, W, C], with the file's own values.

    `white` is the largest value of their type, if it has up to 16 bits. With `opacity`, the file says that its last
    channel is that. `strips` decodes a single image from the top down, as [rows, W, C].

    A `medical` file's values are measurements, which `windowed` gives as its header would have them shown. `origin`
    is the key of the patient or volume, and `place` that of a series with the position in it.
    """

    count: int
    height: int
    width: int
    channels: int
    dtype: np.dtype
    white: int | None
    chunks: Chunks
    opacity: bool = False
    premultiplied: bool = False
    inverted: bool = False
    strips: Chunks | None = None
    medical: bool = False
    windowed: Chunks | None = None
    origin: Callable[[], int] | None = None
    place: tuple[int, tuple[float, ...]] | None = None

    @property
    def kind(self) -> Literal["floats", "deep", "bytes"]:
        return "floats" if self.white is None else "bytes" if self.white <= 255 and self.dtype.kind != "i" else "deep"


def check_size(height: int, width: int, channels: int) -> None:
    if min(height, width, channels) < 1:
        raise ValueError("it has no pixels")
    if height * width > MAX_PIXELS or height * width * channels > MAX_VALUES or channels > MAX_CHANNELS:
        raise ValueError(
            f"{width}×{height}×{channels} is past the limit of {MAX_PIXELS:,} pixels, "
            f"{MAX_CHANNELS} channels and {MAX_VALUES:,} values"
        )


def fixed_white(dtype: np.dtype) -> int | None:
    """The value that stands for white, where the type alone tells."""
    if dtype.kind not in "biuf":
        raise ValueError(f"its values are {dtype}, not numbers")
    return 1 if dtype.kind == "b" else 256**dtype.itemsize - 1 if dtype.kind in "iu" and dtype.itemsize <= 2 else None


def white_of(dtype: np.dtype, low: float, high: float) -> int | None:
    """The first of the usual scales that holds these values, if one does."""
    fixed = fixed_white(dtype)
    whites = (fixed,) if fixed else (1, 255, 65535) if dtype.kind == "f" else (255, 65535)
    overshoots = dtype.kind == "f" and 1 + ROUNDING < high < 2  # surely not a nearly black image on 0–255
    return next((white for white in whites if low >= -ROUNDING and high <= white + ROUNDING and not overshoots), None)


def as_whole(pixels: np.ndarray, white: float, black: float = 0) -> np.ndarray:
    """Values beyond black and white are clipped, and NaN is black."""
    if pixels.dtype.kind == "u" and (black, white) == (0, 256**pixels.itemsize - 1):
        return pixels if pixels.dtype.isnative else pixels.astype(pixels.dtype.newbyteorder("="))
    with np.errstate(over="ignore"):
        above = (pixels.astype(np.float64) - black if black else pixels).astype(np.float32)
        levels = np.fmin(np.fmax(above * (65535 / (white - black)), 0), 65535)
    if pixels.dtype == np.float16:  # too coarse to tell 16-bit levels apart, so bytes would come back changed
        levels = np.rint(levels / BYTE_STEP) * BYTE_STEP
    return np.rint(levels).astype(np.uint16)


def on_background(pixels: np.ndarray) -> np.ndarray:
    """Drop the last channel, which is opacity, as a viewer would: on white, unless the figure itself is white."""
    white = np.iinfo(pixels.dtype).max
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() == white:
        return colour
    opacity, visible = alpha / np.float32(white), colour[alpha[..., 0] > 0]
    background = 0 if visible.size and visible.min() >= PALE * white else white
    return np.rint(colour * opacity + background * (1 - opacity)).astype(pixels.dtype)


def straight(pixels: np.ndarray) -> np.ndarray:
    """Colours as they were before they were multiplied by the opacity."""
    white, alpha = np.iinfo(pixels.dtype).max, pixels[..., -1:]
    colour = np.rint(np.minimum(pixels[..., :-1] * np.float32(white) / np.maximum(alpha, 1), white))
    return np.concatenate([colour.astype(pixels.dtype), alpha], -1)


def with_channels(pictures: Pictures, wanted: int | None) -> Pictures:
    """A stated number of channels settles what a file leaves open: pages may be channels, and opacity a band."""
    if wanted and (pictures.count, pictures.channels) == (wanted, 1) and not pictures.medical:

        def stacked() -> Iterator[np.ndarray]:
            yield np.concatenate(list(pictures.chunks())).transpose(3, 1, 2, 0)

        return replace(pictures, count=1, channels=wanted, chunks=stacked)
    return replace(pictures, opacity=False) if pictures.opacity and pictures.channels == wanted else pictures


def simplest(image: np.ndarray) -> np.ndarray:
    """[H, W, C] with no more bits or channels than it uses, so that copies in other formats become equal."""
    if image.dtype == np.uint16 and not (image % BYTE_STEP).any():
        image = (image // BYTE_STEP).astype(np.uint8)
    if image.shape[2] == 3 and (image[..., 0] == image[..., 1]).all() and (image[..., 0] == image[..., 2]).all():
        image = image[..., :1]
    return np.ascontiguousarray(image)


def pixel_key(image: np.ndarray) -> int:
    """Taken before resizing, so that a sample keeps its side of the split at any image size."""
    return key_of(str(image.shape).encode(), image.data)


def fitted(image: np.ndarray, spec: InputSpec) -> np.ndarray:
    """[H, W, C] as the spec's [channels, height, width], in the same type."""
    channels, height, width = spec.shape
    if image.shape[2] != channels and not (image.shape[2] == 1 or (image.shape[2], channels) == (3, 1)):
        raise ValueError(f"it has {image.shape[2]} channels where {channels} are needed")
    planes = image.transpose(2, 0, 1)
    if spec.resize or planes.shape[1:] != (height, width):
        planes = np.stack([_resized(plane, spec.resize or STRETCH, height, width) for plane in planes])
    if len(planes) > channels:
        planes = np.rint((planes * LUMA[:, None, None]).sum(0, keepdims=True)).astype(image.dtype)
    return planes if len(planes) == channels else planes.repeat(channels, 0)


def _resized(plane: np.ndarray, resize: Resize, height: int, width: int) -> np.ndarray:
    if plane.dtype == np.uint8:
        return np.asarray(resize.apply(Image.fromarray(plane), height, width))
    resized = np.asarray(resize.apply(Image.fromarray(plane.astype(np.float32)), height, width))
    return np.rint(resized).clip(0, np.iinfo(plane.dtype).max).astype(plane.dtype)  # bicubic overshoots at edges
