"""Pixels in one form, [n, H, W, C] of uint8 or uint16, whatever file they came from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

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


@dataclass(frozen=True)
class Pictures:
    """A file's images, known from its header. `deep` means more than 8 bits; `chunks` decodes.

    With `opacity`, the file says that its last channel is that. `guessed_white` is 0 where the type of the values
    gives their scale, or all are 0.
    """

    count: int
    height: int
    width: int
    channels: int
    deep: bool
    chunks: Callable[[], Iterator[np.ndarray]]
    opacity: bool = False
    guessed_white: int = 0

    def __post_init__(self) -> None:
        check_size(self.height, self.width, self.channels)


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
    return 1 if dtype.kind == "b" else 256**dtype.itemsize - 1 if dtype.kind in "iu" and dtype.itemsize <= 2 else None


def white_of(dtype: np.dtype, low: float, high: float) -> int:
    """The value that stands for white among pixels of this type and range."""
    if dtype.kind not in "biuf":
        raise ValueError(f"its values are {dtype}, not numbers")
    if not np.isfinite([low, high]).all():
        raise ValueError("it holds NaN or infinite values")
    fixed = fixed_white(dtype)
    whites = (fixed,) if fixed else (1, 255, 65535) if dtype.kind == "f" else (255, 65535)
    overshoots = dtype.kind == "f" and 1 + ROUNDING < high < 2  # surely not a nearly black image on 0–255
    for white in whites:
        if low >= -ROUNDING and high <= white + ROUNDING and not overshoots:
            return white
    raise ValueError(f"its values run from {low:g} to {high:g}; scale them to 0–1, 0–255 or 0–65535")


def as_whole(pixels: np.ndarray, white: int) -> np.ndarray:
    if pixels.dtype.kind == "u" and white == np.iinfo(pixels.dtype).max:
        return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    levels = np.clip(pixels.astype(np.float32) * (65535 / white), 0, 65535)
    if pixels.dtype == np.float16:  # too coarse to tell 16-bit levels apart, so bytes would come back changed
        levels = np.rint(levels / BYTE_STEP) * BYTE_STEP
    return np.rint(levels).astype(np.uint16)


def on_white(pixels: np.ndarray) -> np.ndarray:
    """Drop the last channel, which is opacity, as a viewer would."""
    white = np.iinfo(pixels.dtype).max
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() == white:
        return colour
    opacity = alpha / np.float32(white)
    return np.rint(colour * opacity + white * (1 - opacity)).astype(pixels.dtype)


def with_channels(pictures: Pictures, wanted: int | None) -> Pictures:
    """A stated number of channels settles what a file leaves open: pages may be channels, and opacity a band."""
    if wanted and (pictures.count, pictures.channels) == (wanted, 1):

        def stacked() -> Iterator[np.ndarray]:
            yield np.concatenate(list(pictures.chunks())).transpose(3, 1, 2, 0)

        return replace(pictures, count=1, channels=wanted, chunks=stacked)
    if pictures.opacity and pictures.channels != wanted:
        return replace(pictures, channels=pictures.channels - 1, chunks=lambda: map(on_white, pictures.chunks()))
    return pictures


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
