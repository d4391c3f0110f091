"""Images: which files hold them, what size suits them, and how they become samples."""

import importlib
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np

from jepaflow.configs.data import DataConfig
from jepaflow.configs.support.text import counted, listed
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.files.listing import File, suffix_of
from jepaflow.tasks.data.images.pixels import BYTE_STEP, Pictures, fitted, pixel_key, simplest, with_channels
from jepaflow.tasks.data.images.stacks import MAX_BANDS, in_memory, pictures_of
from jepaflow.tasks.data.modality import Block, Layout, Modality

# HEIC and DICOM are listed so that they are named as unreadable rather than passed over.
PILLOW_ENDINGS = "jpe?g|jpe|jfif|a?png|bmp|gif|webp|avif|p[bgpn]m|jp2|j2k|tga|hei[cf]|dcm"
# A pattern for the end of a file's name, and the module whose `read` (and `labels`, if it has them) handles it.
PICTURE_READERS = {
    rf"\.({PILLOW_ENDINGS})": "jepaflow.tasks.data.images.picture",
    r"\.tiff?": "jepaflow.tasks.data.images.tiff",
}
ARRAY_READERS = {
    r"\.np[yz]": "jepaflow.tasks.data.images.npy",
    r"(idx\d?[-.]ubyte|\.idx\d?)(\.gz)?": "jepaflow.tasks.data.images.idx",
    r"\.bin": "jepaflow.tasks.data.images.cifar",
}
READERS = PICTURE_READERS | ARRAY_READERS

LARGEST_AUTO_SIDE = 64  # what a CPU trains in minutes
BLOCK_VALUES = 1 << 22
CHANNEL_NAMES = {1: ("grey",), 3: ("red", "green", "blue")}


class Images(Modality):
    sample = file = "image"
    origin = "pixels"
    folders_are_classes = True

    def __init__(self, config: DataConfig) -> None:
        self.config = config

    def select(self, files: list[File]) -> list[File]:
        """Arrays count only where there are no pictures: beside those, they are embeddings or masks."""
        pictures = [file for file in files if _reader_name(file.path, PICTURE_READERS)]
        if pictures:
            return pictures
        arrays = [file for file in files if _reader_name(file.path, ARRAY_READERS)]
        labels = [file for file in arrays if "labels" in file.path.name.lower() and suffix_of(file.path) != ".npz"]
        return [file for file in arrays if file not in labels]

    def parts(self, path: Path) -> list[Path]:
        return [path]

    def survey(self, path: Path) -> list[int]:
        found = with_channels(_reader(path).read(path), None)
        side = max(found.height, found.width)
        return [found.count, side, found.channels, int(found.deep), int(found.opacity), found.guessed_white]

    def layout(self, surveys: Sequence[list[int]], spec: InputSpec | None) -> Layout:
        counts, sides, channels, deep, _, _ = _columns(surveys)
        if spec is None:
            side = min(_typical(sides, counts), LARGEST_AUTO_SIDE)
            side = side if self.config.image_size == "auto" else self.config.image_size
            count = max(_typical(channels, counts), 3 if 3 in channels else 1)
            count = count if self.config.channels == "auto" else self.config.channels
            names = CHANNEL_NAMES.get(count, tuple(f"band-{index}" for index in range(count)))
            spec = InputSpec(kind="image", channels=names, size=(side, side), mean=(), std=(), bounds=(0.0, 1.0))
        dtype, count = "uint8" if len(deep) and not deep.any() else "uint16", len(spec.channels)
        stated = count > 1 and (count != 3 or self.config.channels == 3)
        return Layout(spec=spec, dtype=dtype, settings={"channels": count} if stated else {})

    def decode(self, path: Path, layout: Layout) -> Iterator[Block]:
        return _blocks(_reader(path).read(path), layout)

    def from_array(self, array: np.ndarray, layout: Layout) -> Iterator[Block]:
        return _blocks(pictures_of(in_memory(array), grey=len(layout.spec.channels) == 1), layout)

    def sample_names(self, file: File, rows: range, *, alone: bool) -> list[str]:
        return [file.name] if alone else [f"{file.name}[{row}]" for row in rows]

    def own_labels(self, path: Path) -> dict[str, np.ndarray]:
        reader = _reader(path)
        return reader.labels(path) if hasattr(reader, "labels") else {}

    def describe(self, layout: Layout, surveys: Sequence[list[int]]) -> str:
        count, (height, width) = len(layout.spec.channels), layout.spec.size
        colour = {1: "grey", 3: "colour"}.get(count, f"{count} channels")
        if (resize := layout.spec.resize) and (resize.keep_aspect or resize.crop_pct < 1):
            colour += ", centre-cropped"
        sides = sorted({survey[1] for survey in surveys})
        found = f"{sides[0]}" if len(sides) == 1 else f"{sides[0]} to {sides[-1]}" if sides else ""
        size = f"Images: {width}×{height}, {colour}" + (f" (the files' longer side is {found})" if found else "")
        return ". ".join([size, *_guesses(surveys, count)])


def _columns(surveys: Sequence[list[int]]) -> np.ndarray:
    return np.array(surveys, np.int64).reshape(-1, 6).T


def _guesses(surveys: Sequence[list[int]], wanted: int) -> Iterator[str]:
    """What the files leave open, and how it was taken."""
    counts, _, channels, _, opacity, whites = _columns(surveys)
    if (blended := channels[(opacity == 1) & (channels + 1 != wanted)]).size:
        files, bands = counted(blended.size, "TIFF"), blended[0] + 1
        yield f"The last channel of {files} is taken for opacity: if it is a band, set data.channels: {bands}"
    if len(counts) > 1 and len(set(counts)) == 1 and 1 < counts[0] <= MAX_BANDS and channels.max() == wanted == 1:
        yield f"Each file is taken for {counts[0]} images: if they are its channels, set data.channels: {counts[0]}"
    scales, files_on = np.unique(whites[whites > 0], return_counts=True)
    if len(scales) > 1:
        found = listed(f"0–{scale} in {counted(count, 'file')}" for scale, count in zip(scales, files_on, strict=True))
        yield f"Values are taken to span {found}: if all share one scale, save them as 8 or 16 bits"


def _typical(values: np.ndarray, counts: np.ndarray) -> int:
    return int(np.quantile(values, 0.5, weights=counts, method="inverted_cdf"))


def _reader_name(path: Path, readers: dict[str, str]) -> str | None:
    name = path.name.lower()
    return next((module for ending, module in readers.items() if re.search(f"(?:{ending})$", name)), None)


def _reader(path: Path) -> ModuleType:
    return _imported(_reader_name(path, READERS) or "jepaflow.tasks.data.images.picture")


_imported = cache(importlib.import_module)


def _blocks(pictures: Pictures, layout: Layout) -> Iterator[Block]:
    shape = layout.spec.shape
    most = max(1, BLOCK_VALUES // int(np.prod(shape)))
    for chunk in with_channels(pictures, layout.settings.get("channels")).chunks():
        for start in range(0, len(chunk), most):
            images = chunk[start : start + most]
            x, ids = np.empty((len(images), *shape), layout.dtype), np.empty(len(images), np.int64)
            for row, image in enumerate(map(simplest, images)):
                ids[row] = pixel_key(image)
                x[row] = _stored(fitted(image, layout.spec), x.dtype)
            yield Block(x, ids, ids)


def _stored(planes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if planes.dtype == dtype:
        return planes
    return planes * np.uint16(BYTE_STEP) if dtype == np.uint16 else np.rint(planes / BYTE_STEP)
