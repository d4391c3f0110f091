"""What is known of an image file before it is decoded for good: its size, and for deep files their values' span."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jepaflow.tasks.data.images.formats import naming
from jepaflow.tasks.data.images.pixels import MAX_PIXELS, Pictures, check_size, white_of

MAX_SLIDE_PIXELS = 40_000_000_000  # 200,000 pixels a side: a whole glass slide at 40×
MAX_OUTLIER_SHARE = 0.05  # three bright pixels in an 8×8 image
MIN_LEVELS = 8  # among fewer different values, a gap below does not show a no-data mark


class Survey(NamedTuple):
    """`kind` and `white` are those of `Pictures`. `deep` files are cached with 16 bits.

    `low` and `high` span the values without outliers, and `peak` is the largest. They are not measured for bytes,
    nor for a file with a window.
    """

    images: int = 0
    side: int = 0
    channels: int = 0
    deep: bool = False
    opacity: bool = False
    kind: str = "bytes"
    white: int | None = 255
    low: float | None = None
    high: float | None = None
    peak: float | None = None
    medical: bool = False
    windowed: bool = False
    place: Any = None

    def stored(self) -> list[Any]:
        """Without the defaults at its end, which a million 8-bit files would repeat."""
        used = [at for at, name in enumerate(self._fields, 1) if getattr(self, name) != self._field_defaults[name]]
        return list(self[: max([3, *used])])


def surveys_of(stored: Iterable[Sequence[Any]]) -> list[Survey]:
    return [Survey(*each) for each in stored]


def survey(parts: Iterable[tuple[str, Pictures]]) -> Survey:
    found = []
    for name, part in parts:
        with naming(name):
            found.append(_of_part(part))
    if len(found) < 2:
        return found[0] if found else Survey()
    counts, measured = [each.images for each in found], [each for each in found if each.peak is not None]
    whole = (measured or found)[0]._replace(
        images=sum(counts),
        side=typical([each.side for each in found], counts),
        channels=max(each.channels for each in found),
        deep=any(each.deep for each in found),
        place=None,
    )
    if not measured:
        return whole
    low, high = span_of(measured)
    return whole._replace(low=low, high=high, peak=max(each.peak or 0 for each in measured))


def typical(values: Sequence[int], counts: Sequence[int]) -> int:
    return int(np.quantile(values, 0.5, weights=counts, method="inverted_cdf"))


def span_of(measured: Sequence[Survey]) -> tuple[float, float]:
    """Of several files, without the few whose values lie far beyond all the others'."""
    lows, highs = (np.sort([getattr(each, end) for each in measured]) for end in ("low", "high"))
    return -_before_a_gap(-lows[::-1], -highs[len(highs) // 2]), _before_a_gap(highs, lows[len(lows) // 2])


def pieces(pictures: Pictures) -> Iterator[np.ndarray]:
    """All the values, a part at a time. A slide need not fit in memory."""
    return pictures.strips() if pictures.strips and pictures.height * pictures.width > MAX_PIXELS else pictures.chunks()


def check_limits(pictures: Pictures, *, streamed: bool) -> None:
    if not (streamed and pictures.strips):
        try:
            check_size(pictures.height, pictures.width, pictures.channels)
        except ValueError as error:
            raise ValueError(f"{error}{'; set data.tile to read it in tiles' * bool(pictures.strips)}") from None
    elif pictures.height * pictures.width > MAX_SLIDE_PIXELS:
        raise ValueError(f"it is past the limit of {MAX_SLIDE_PIXELS:,} pixels for a slide")
    else:
        check_size(1, pictures.width, pictures.channels)


def _of_part(part: Pictures) -> Survey:
    check_limits(part, streamed=True)
    found = Survey(
        *(part.count, max(part.height, part.width), part.channels - part.opacity),
        deep=(part.white != 255 and part.dtype != bool) or bool(part.windowed),
        opacity=part.opacity,
        kind=part.kind,
        white=part.white,
        medical=part.medical,
        windowed=bool(part.windowed),
        place=part.place,
    )
    if part.kind == "bytes" or part.windowed:
        return found
    ends = [each for piece in pieces(part) for each in _ends(piece[..., : found.channels])]
    if not ends:
        return found
    lows, highs, peaks = zip(*ends, strict=True)
    small = part.dtype.kind != "f" and white_of(part.dtype, min(lows), max(peaks)) == 255  # bytes in a wider type
    return found._replace(deep=not small, low=min(lows), high=max(highs), peak=max(peaks))


def _ends(pixels: np.ndarray) -> list[tuple[float, float, float]]:
    """The lowest and highest value without hot pixels and no-data marks, and the highest of all, if any."""
    values = np.sort(pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels, axis=None)
    if not len(values):
        return []
    low, measured = float(values[0]), values[np.searchsorted(values, values[0], "right") :]
    high = _before_a_gap(values, float(measured[0]) if low < 0 and len(measured) else low)
    # A mark such as -9999 may fill any share of an image.
    marked = low < 0 and len(measured) and float(measured[0]) - low > 2 * (high - float(measured[0]))
    if marked and np.count_nonzero(measured[1:] != measured[:-1]) >= MIN_LEVELS:
        low = float(measured[0])
    return [(low, high, float(values[-1]))]


def _before_a_gap(rising: np.ndarray, start: float) -> float:
    """The last value, unless the last few lie further from the rest than the rest reach from `start`."""
    top = rising[-1 - math.floor(MAX_OUTLIER_SHARE * len(rising)) :].astype(np.float64)
    reach = top[:-1] - start
    gaps = np.flatnonzero((np.diff(top) > reach) & (reach > 0))
    return float(top[gaps[0]] if len(gaps) else top[-1])
