"""What a model is fed, described without torch."""

from typing import Literal

from PIL import Image
from pydantic import Field

from jepaflow.configs.data import MAX_IMAGE_SIZE, MIN_TILE
from jepaflow.configs.section import Value

# A longer strip loses its ends before it is resized, which could otherwise take any amount of memory.
MAX_ASPECT = 64


class Resize(Value):
    """How an image gets a spec's size: it is resized to that size / `crop_pct`, and its centre is cropped.

    With `keep_aspect` the shorter edge gets that length. A crop's offset is rounded down, as transformers does, or
    with `round_offset` to the nearest pixel, as torchvision does. With `pad` the longer edge gets that
    length instead, and the rest is black.
    """

    keep_aspect: bool = False
    crop_pct: float = Field(1.0, ge=0.25, le=4)
    interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] = "bilinear"
    round_offset: bool = False
    pad: bool = Field(False, exclude_if=lambda pad: not pad)

    def apply(self, image: Image.Image, height: int, width: int) -> Image.Image:
        size = round(width / self.crop_pct), round(height / self.crop_pct)
        if self.pad:
            long = max(image.size)
            size = max(1, round(size[0] * image.width / long)), max(1, round(size[1] * image.height / long))
        elif self.keep_aspect:
            short = min(image.size)
            image = self._centre(image, *(min(edge, MAX_ASPECT * short) for edge in image.size))
            size = max(size) * image.width // short, max(size) * image.height // short
        return self._centre(image.resize(size, Image.Resampling[self.interpolation.upper()]), width, height)

    def _centre(self, image: Image.Image, width: int, height: int) -> Image.Image:
        if image.size == (width, height):
            return image
        spare = image.width - width, image.height - height
        left, top = (round(pixels / 2) if self.round_offset else pixels // 2 for pixels in spare)
        return image.crop((left, top, left + width, top + height))


STRETCH = Resize()


class ValueRange(Value):
    """The values in a file that become 0 and 1. A range that was not `stated` is a guess from the training data.

    It `covers` the files whose type has no white ("floats", and wide integers), those too that have over 8 bits
    ("deep"), or "all". `seen` is the training data's own span, which a stated range may be only a part of.
    """

    low: float
    high: float
    covers: Literal["floats", "deep", "all"] = "deep"
    stated: bool = False
    seen: tuple[float, float] | None = None

    @property
    def bounds(self) -> tuple[float, float]:
        return self.low, self.high


class InputSpec(Value):
    """One sample is float32 [channels, *size]: an image in [0, 1], or a window of signals.

    Without `resize`, whole images are stretched to `size`. With `tile`, they are first cut into tiles of that side.
    Without `range`, white is the largest value of a file's type.
    """

    kind: str
    channels: tuple[str, ...]
    size: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bounds: tuple[float, float] | None = None
    rate: float | None = None
    # Left out when unset, since the cache's names and the sites' signed requests are made from this JSON.
    resize: Resize | None = Field(None, exclude_if=lambda resize: resize is None)
    tile: int | None = Field(None, ge=MIN_TILE, le=MAX_IMAGE_SIZE, exclude_if=lambda tile: tile is None)
    range: ValueRange | None = Field(None, exclude_if=lambda span: span is None)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.channels), *self.size)
