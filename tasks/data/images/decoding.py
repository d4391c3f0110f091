"""From a file's values to samples: one value range, tiles, and a key for each image that the range does not change."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from jepaflow.models.inputs import ValueRange
from jepaflow.tasks.data.cache.hashing import key_of
from jepaflow.tasks.data.images import formats
from jepaflow.tasks.data.images.pixels import (
    BYTE_STEP,
    Chunks,
    Pictures,
    as_whole,
    fitted,
    on_background,
    pixel_key,
    simplest,
    straight,
    white_of,
    with_channels,
)
from jepaflow.tasks.data.images.ranges import covers
from jepaflow.tasks.data.images.survey import check_limits, pieces
from jepaflow.tasks.data.modality import Block, Layout, Unusable

BLOCK_VALUES = 1 << 22
BLOCK_SAMPLES = 1024
# A slide's bare glass is at least this bright and at most this uneven, as shares of white.
GLASS_MEAN, GLASS_STD = 0.85, 0.02
NOT_A_NUMBER = "Values: NaN is read as black"
BLANK_TILES = "Tiles: blank ones are left out"


class Sample(NamedTuple):
    name: str
    planes: np.ndarray
    key: int
    origin: int


def blocks(
    parts: Iterable[tuple[str, Pictures]], layout: Layout, file_key: Callable[[], int] | None
) -> Iterator[Block]:
    """`file_key` is the origin of all tiles; without it, a tile's origin is its own image."""
    remarks: set[str] = set()
    samples = (sample for name, part in parts for sample in _samples(name, part, layout, file_key, remarks))
    most, empty = min(BLOCK_SAMPLES, max(1, BLOCK_VALUES // int(np.prod(layout.spec.shape)))), True
    while some := list(islice(samples, most)):
        names, planes, keys, origins = zip(*some, strict=True)
        x, empty = np.array([_stored(one, np.dtype(layout.dtype)) for one in planes], layout.dtype), False
        yield Block(
            x, np.array(keys), np.array(origins), names=names if names[0] else (), remarks=tuple(sorted(remarks))
        )
    if empty:
        raise Unusable("all its tiles are blank" if remarks else "it holds no images")


def _samples(
    name: str, pictures: Pictures, layout: Layout, file_key: Callable[[], int] | None, remarks: set[str]
) -> Iterator[Sample]:
    pictures, span, tile = with_channels(pictures, layout.settings.get("channels")), layout.spec.range, layout.spec.tile
    with formats.naming(name):
        check_limits(pictures, streamed=bool(tile))
        span = span if covers(span, pictures.kind) else None
        windowed = None if span and span.stated else pictures.windowed
        white = 65535 if windowed else _own_white(pictures, needed=span is None)
        origin_of = pictures.origin or (file_key if tile else None)
        origin = cache(origin_of) if origin_of else None
        # Features are cached by a sample's key and the model's range, so a range that is the data's own joins the key.
        salt = str(span.bounds).encode() if span and layout.settings.get("own_range") else None
        for where, raw, source in _cut(pictures, windowed or pictures.chunks, tile):
            plain = _finished(as_whole(raw, white), pictures) if white else np.ascontiguousarray(raw, np.float32)
            shown = _in_range(raw, span, white, pictures) if span and not windowed else plain
            if tile and _is_blank(shown):
                remarks.add(BLANK_TILES)
                continue
            if not white and np.isnan(plain).any():
                remarks.add(NOT_A_NUMBER)
            key = pixel_key(plain)
            yield Sample(
                name + where if tile or (name and pictures.count > 1) else name,
                fitted(shown, layout.spec),
                key_of(salt, key.to_bytes(8, signed=True)) if salt else key,
                origin() if origin else source or key,
            )


def _cut(pictures: Pictures, chunks: Chunks, tile: int | None) -> Iterator[tuple[str, np.ndarray, int | None]]:
    """Each image or tile, with where it lies in the file, and for a tile the key of its image if that is whole."""
    if tile and pictures.strips:
        yield from ((f"[{corner}]", raw, None) for corner, raw in _tiles(pictures.strips(), pictures.height, tile))
        return
    for index, image in enumerate(chain.from_iterable(chunks())):
        if not tile:
            yield f"[{index}]", image, None
            continue
        page, source = f"{index}," * (pictures.count > 1), pixel_key(np.ascontiguousarray(image))
        yield from ((f"[{page}{corner}]", raw, source) for corner, raw in _tiles([image], len(image), tile))


def _own_white(pictures: Pictures, *, needed: bool) -> int | None:
    """White on the usual scale that holds all of the file's values. A sample's key is taken there, if there is one."""
    if pictures.dtype.kind in "bu" and pictures.white:
        return pictures.white
    if pictures.medical and not needed:
        return None
    ends = np.array([(piece.min(), piece.max()) for piece in pieces(pictures)], np.float64)
    white = white_of(pictures.dtype, ends.min(), ends.max())
    if white is None and needed:
        found = f"its values run from {ends.min():g} to {ends.max():g}"
        found = found if np.isfinite(ends).all() else "it holds NaN or infinite values"
        raise ValueError(f"{found}; set data.range to the values that stand for black and white")
    return white


def _in_range(raw: np.ndarray, span: ValueRange, white: int | None, pictures: Pictures) -> np.ndarray:
    levels = as_whole(raw, span.high, span.low)
    if pictures.opacity and levels is not raw:  # which has its own scale
        levels[..., -1] = as_whole(raw[..., -1].astype(np.float32), white or pictures.white or 1)
    return _finished(levels, pictures)


def _finished(levels: np.ndarray, pictures: Pictures) -> np.ndarray:
    levels = ~levels if pictures.inverted else levels
    levels = straight(levels) if pictures.premultiplied else levels
    return simplest(on_background(levels) if pictures.opacity else levels)


def _tiles(strips: Iterable[np.ndarray], height: int, side: int) -> Iterator[tuple[str, np.ndarray]]:
    """Row by row. The last of a row or column overlaps the one before it, so that no edge is lost."""
    held, start, top = None, 0, 0
    for strip in strips:
        held = strip if held is None else np.concatenate([held, strip])
        width, tall = strip.shape[1], min(side, height)
        while top < height and (y := min(top, height - tall)) + tall <= start + len(held):
            for x in dict.fromkeys(max(0, min(left, width - side)) for left in range(0, width, side)):
                yield f"x={x},y={y}", held[y - start : y - start + tall, x : x + side]
            top, start, held = top + side, y, held[y - start :]


def _is_blank(tile: np.ndarray) -> bool:
    shares = tile / np.float32(np.iinfo(tile.dtype).max)
    spread = shares.std((0, 1)).max()
    return bool((tile == tile[0, 0]).all() or (shares.mean() > GLASS_MEAN and spread < GLASS_STD))


def _stored(planes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if planes.dtype == dtype:
        return planes
    return planes * np.uint16(BYTE_STEP) if dtype == np.uint16 else np.rint(planes / BYTE_STEP)
