"""Images: what size suits a source's files, how they become samples, and what the notes say of them."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jepaflow.configs.data import DataConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import counted
from jepaflow.models.inputs import STRETCH, InputSpec
from jepaflow.tasks.data.cache.hashing import digest_of, key_of
from jepaflow.tasks.data.files.listing import File
from jepaflow.tasks.data.images import formats
from jepaflow.tasks.data.images.decoding import blocks
from jepaflow.tasks.data.images.pixels import Pictures
from jepaflow.tasks.data.images.stacks import MAX_BANDS, in_memory, pictures_of
from jepaflow.tasks.data.images.survey import Survey, survey, surveys_of, typical
from jepaflow.tasks.data.modality import Block, Layout, Modality, Unusable

LARGEST_AUTO_SIDE = 64  # what a CPU trains in minutes
CHANNEL_NAMES = {1: ("grey",), 3: ("red", "green", "blue")}


class Images(Modality):
    sample = file = "image"
    origin = "pixels"
    folders_are_classes = True

    def __init__(self, config: DataConfig) -> None:
        self.config = config

    def select(self, files: list[File]) -> list[File]:
        return formats.select(files)

    def parts(self, path: Path) -> list[Path]:
        return [path]

    def survey(self, path: Path) -> list[Any]:
        try:
            return survey(formats.read(path)).stored()
        except Unusable:  # such as a DICOM report; decoding passes over it
            return Survey().stored()

    def layout(self, surveys: Sequence[list[Any]], spec: InputSpec | None) -> Layout:
        files = [each for each in surveys_of(surveys) if each.images]
        if surveys and not files:
            raise InputError(
                "data.source: its files hold no images, only reports, contours or the like. Check the path."
            )
        if spec is None:
            counts, channels = [each.images for each in files], [each.channels for each in files]
            side = min(
                typical([each.side for each in files], counts), self.config.tile or LARGEST_AUTO_SIDE, LARGEST_AUTO_SIDE
            )
            side = side if self.config.image_size == "auto" else self.config.image_size
            count = max(typical(channels, counts), 3 if 3 in channels else 1)
            count = count if self.config.channels == "auto" else self.config.channels
            names = CHANNEL_NAMES.get(count, tuple(f"band-{index}" for index in range(count)))
            spec = InputSpec(kind="image", channels=names, size=(side, side), mean=(), std=(), bounds=(0.0, 1.0))
            spec = as_configured(spec, self.config)
        dtype, count = "uint8" if files and not any(each.deep for each in files) else "uint16", len(spec.channels)
        stated = count > 1 and (count != 3 or self.config.channels == 3)
        return Layout(spec=spec, dtype=dtype, settings={"channels": count} if stated else {})

    def decode(self, path: Path, layout: Layout) -> Iterator[Block]:
        return blocks(formats.read(path), layout, None if formats.is_collection(path) else partial(_file_key, path))

    def from_array(self, array: np.ndarray, layout: Layout) -> Iterator[Block]:
        return blocks([("", array_pictures(array, layout.spec))], layout, None)

    def sample_names(self, file: File, rows: range, *, alone: bool) -> list[str]:
        return [file.name] if alone else [f"{file.name}[{row}]" for row in rows]

    def own_labels(self, path: Path) -> dict[str, np.ndarray]:
        return formats.array_labels(path)

    def grouping(self, layout: Layout, surveys: Sequence[list[Any]]) -> str | None:
        files = [each for each in surveys_of(surveys) if each.medical]
        return "patient" if any(each.place for each in files) else "file" if files or layout.spec.tile else None

    def describe(self, layout: Layout, surveys: Sequence[list[Any]]) -> str:
        spec, files = layout.spec, [each for each in surveys_of(surveys) if each.images]
        count, (height, width), resize = len(spec.channels), spec.size, spec.resize or STRETCH
        colour = {1: "grey", 3: "colour"}.get(count, f"{count} channels")
        colour += ", padded" if resize.pad else ", centre-cropped" if resize.keep_aspect or resize.crop_pct < 1 else ""
        colour += f", from tiles of {spec.tile}" if spec.tile else ""
        sides = sorted({each.side for each in files})
        found = f"{sides[0]}" if len(sides) == 1 else f"{sides[0]} to {sides[-1]}" if sides else ""
        size = f"Images: {width}×{height}, {colour}" + (f" (the files' longer side is {found})" if found else "")
        return ". ".join([size, *_guesses(files, count)])


def as_configured(spec: InputSpec, config: DataConfig) -> InputSpec:
    """With `data.resize` and `data.tile`, where they are set."""
    resize = spec.resize
    if config.resize:
        how = {"keep_aspect": config.resize == "crop", "pad": config.resize == "pad", "crop_pct": 1.0}
        resize = (resize or STRETCH).model_copy(update=how) if resize or config.resize != "stretch" else None
    return spec.model_copy(update={"resize": resize, "tile": config.tile or spec.tile})


def array_pictures(array: np.ndarray, spec: InputSpec) -> Pictures:
    return pictures_of(in_memory(array), grey=len(spec.channels) == 1)


def _file_key(path: Path) -> int:
    return key_of(digest_of(path).encode())


def _guesses(files: Sequence[Survey], wanted: int) -> Iterator[str]:
    """What the files leave open, and how it was taken."""
    if blended := [each.channels + 1 for each in files if each.opacity and each.channels + 1 != wanted]:
        tiffs = counted(len(blended), "TIFF")
        yield f"The last channel of {tiffs} is taken for opacity: if it is a band, set data.channels: {blended[0]}"
    counts, grey = (
        {each.images for each in files},
        all(each.channels == wanted == 1 and not each.medical for each in files),
    )
    if len(files) > 1 and len(counts) == 1 and 1 < (count := min(counts)) <= MAX_BANDS and grey:
        yield f"Each file is taken for {count} images: if they are its channels, set data.channels: {count}"
