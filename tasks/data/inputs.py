"""Samples for a stored model to embed: prepared as in training, but streamed in input order and not cached."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from jepaflow.configs.data import DataConfig, is_url
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import counted, listed
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.files.listing import File, as_text
from jepaflow.tasks.data.files.named import NAMED
from jepaflow.tasks.data.files.parallel import Unreadable, attempt, in_threads
from jepaflow.tasks.data.files.sources import list_source
from jepaflow.tasks.data.files.urls import mirrored
from jepaflow.tasks.data.images.modality import array_pictures
from jepaflow.tasks.data.images.sources import InputCheck, in_spatial_order
from jepaflow.tasks.data.images.survey import Survey, survey
from jepaflow.tasks.data.modality import DROP_REASONS, MARKED, Block, Layout, Modality, Unusable, as_float, modality_of
from jepaflow.tasks.data.notes import by_reason, unreadable_error

logger = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | np.ndarray
# Told the files that are done, and their number.
OnFile = Callable[[int, int], None]
ARRAY = File(Path(), "the array")
CHUNK_SAMPLES = 256
# Large samples come fewer at a time: an encoder's activations are a hundred times their size.
CHUNK_VALUES = 1 << 22


@dataclass(frozen=True)
class InputChunk:
    """`x` is float32 [n, channels, *size]. `columns` has `names`, and for windows their start and end in seconds.

    `wholes` names the file, series or record that each sample is a part of. The parts of one follow each other.
    """

    x: np.ndarray
    columns: dict[str, np.ndarray]
    wholes: np.ndarray


def read_inputs(
    source: Source,
    spec: InputSpec,
    config: DataConfig,
    channels: tuple[str, ...] | None = None,
    on_file: OnFile | None = None,
) -> Iterator[InputChunk]:
    """Duplicates are kept. Files and windows that training would skip are left out, and logged as warnings."""
    if unknown := set(channels or ()) - set(spec.channels):
        raise InputError(f"The model has no channel {min(unknown)!r}. Choose from: {', '.join(spec.channels)}.")
    modality = modality_of(spec.kind, config)
    layout = modality.layout([], spec.model_copy(update={"channels": channels or spec.channels}))
    size = min(CHUNK_SAMPLES, max(1, CHUNK_VALUES // math.prod(spec.shape)))
    if isinstance(source, np.ndarray):
        return _rechunked(_from_array(source, modality, layout, config), size)
    paths = [source] if isinstance(source, str | os.PathLike) else source
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError("The input must be a path, a list of paths or a NumPy array, and not empty.")
    return _rechunked(_from_paths([os.fspath(path) for path in paths], modality, layout, config, on_file), size)


def _from_array(array: np.ndarray, modality: Modality, layout: Layout, config: DataConfig) -> Iterator[InputChunk]:
    start = 0
    try:
        surveys = {ARRAY: survey([("", array_pictures(array, layout.spec))])} if layout.spec.kind == "image" else {}
        check = InputCheck(surveys, layout, config.range)
        for block in modality.from_array(array, check.layout(ARRAY)):
            names = block.names or [str(row) for row in range(start, start + len(block.x))]
            chunk = _chunk(block, list(names), layout, ARRAY.name)
            check.add(ARRAY, chunk.x)
            yield chunk
            start += len(block.x)
    except (ValueError, Unusable) as error:
        raise InputError(f"The array cannot be read as {modality.sample}s: {error}.") from error
    for warning in check.warnings():
        logger.warning("%s.", warning)


def _from_paths(
    paths: list[str], modality: Modality, layout: Layout, config: DataConfig, on_file: OnFile | None
) -> Iterator[InputChunk]:
    def opened(file: File) -> tuple[File, Iterator[Block | Unusable | Unreadable]]:
        blocks = _blocks(file, modality, check.layout(file))
        return file, chain(list(islice(blocks, 2)), blocks)  # a thread decodes small files whole

    def surveyed(file: File) -> Survey:
        found = attempt(lambda: modality.survey(file.path))
        return Survey() if isinstance(found, Unreadable) else Survey(*found)  # decoding it says why

    unreadable: dict[File, str] = {}
    skipped, count = {}, 0
    with TemporaryDirectory() if NAMED.keys() & paths or any(map(is_url, paths)) else nullcontext("") as scratch:
        files = [file for path in paths for file in _files(path, modality, config, Path(scratch), len(paths) > 1)]
        surveys = dict(zip(files, in_threads(surveyed, files), strict=True)) if layout.spec.kind == "image" else {}
        check, wholes = InputCheck(surveys, layout, config.range), {}
        if any(each.place for each in surveys.values()):
            files = list(wholes := in_spatial_order(surveys))
        for done, (file, blocks) in enumerate(in_threads(opened, files), 1):
            for chunk in _named_chunks(file, wholes.get(file, file.name), blocks, modality, layout):
                if isinstance(chunk, InputChunk):
                    count += len(chunk.x)
                    check.add(file, chunk.x)
                    yield chunk
                elif isinstance(chunk, Unreadable) and config.on_unreadable == "error":
                    unreadable[file] = str(chunk)
                else:
                    skipped[file.name] = str(chunk)
            if on_file:
                on_file(done, len(files))
    if unreadable:
        raise unreadable_error(unreadable, modality)
    if count == 0:
        raise InputError("\n".join([f"{listed(paths)}: no usable {modality.sample}s.", *by_reason(skipped)]))
    if skipped:
        logger.warning("Left out: %s", listed(f"{name}: {why}" for name, why in skipped.items()))
    for warning in check.warnings():
        logger.warning("%s.", warning)


def _files(path: str, modality: Modality, config: DataConfig, scratch: Path, several: bool) -> list[File]:
    """Among several inputs, a name starts with the path as it was given."""
    local = mirrored(path, scratch)
    above = path if Path(local).is_dir() else os.path.dirname(path)  # noqa: PTH120 (keeps the path's spelling)
    prefix = as_text(above.rstrip("/") + "/") if several and above else ""
    return list_source(local, modality, scratch, prefix, config.exclude)[0]


def _blocks(file: File, modality: Modality, layout: Layout) -> Iterator[Block | Unusable | Unreadable]:
    def decoded() -> Iterator[Block | Unusable]:
        try:
            yield from modality.decode(file.path, layout)
        except Unusable as reason:
            yield reason

    blocks = decoded()
    while (step := attempt(lambda: next(blocks, None))) is not None:
        yield step


def _named_chunks(
    file: File, whole: str, blocks: Iterator[Block | Unusable | Unreadable], modality: Modality, layout: Layout
) -> Iterator[InputChunk | Exception]:
    head = list(islice(blocks, 2))
    alone = len(head) == 1 and isinstance(head[0], Block) and len(head[0].x) == 1
    start = dropped = 0
    for block in chain(head, blocks):
        if not isinstance(block, Block):
            yield block
            continue
        names = [file.name + name for name in block.names]
        names = names or modality.sample_names(file, range(start, start + len(block.x)), alone=alone)
        start, dropped = start + len(block.x), dropped + int(np.count_nonzero(block.dropped))
        yield _chunk(block, names, layout, whole)
    if dropped:
        yield Unusable(f"{counted(dropped, modality.sample)} with a gap, a flat line or clipping")


def _chunk(block: Block, names: list[str], layout: Layout, whole: str) -> InputChunk:
    columns = {"names": np.array(names, str)}
    if layout.spec.rate:
        starts = np.broadcast_to(block.start_seconds, len(block.x))
        columns |= {"start_seconds": starts, "end_seconds": starts + layout.spec.size[0] / layout.spec.rate}
    if MARKED in block.extras:
        columns[MARKED] = np.array(["", *DROP_REASONS[1:]])[block.extras[MARKED]]
    kept = np.broadcast_to(block.dropped, len(block.x)) == 0
    columns = {key: values[kept] for key, values in columns.items()}
    return InputChunk(as_float(block.x[kept]), columns, np.full(np.count_nonzero(kept), whole))


def _rechunked(chunks: Iterable[InputChunk], size: int) -> Iterator[InputChunk]:
    """Chunks of `size` samples, but for the last."""
    waiting: list[InputChunk] = []
    count = 0
    for chunk in chunks:
        start = 0
        while start < len(chunk.x):
            part = slice(start, min(len(chunk.x), start + size - count))
            columns = {key: values[part] for key, values in chunk.columns.items()}
            waiting.append(InputChunk(chunk.x[part], columns, chunk.wholes[part]))
            start, count = part.stop, count + part.stop - start
            if count == size:
                yield _concatenated(waiting)
                waiting, count = [], 0
    if waiting:
        yield _concatenated(waiting)


def _concatenated(chunks: list[InputChunk]) -> InputChunk:
    columns = {key: np.concatenate([chunk.columns[key] for chunk in chunks]) for key in chunks[0].columns}
    return InputChunk(
        np.concatenate([chunk.x for chunk in chunks]), columns, np.concatenate([chunk.wholes for chunk in chunks])
    )
