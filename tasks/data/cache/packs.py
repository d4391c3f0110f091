"""Files' digests, and their decoded samples in packs. A pack never changes: new files make a new pack."""

import json
import os
import shutil
import threading
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from jepaflow.configs.support.files import locked, write_atomically
from jepaflow.tasks.data.cache.hashing import digest_of, name_of
from jepaflow.tasks.data.files.listing import File
from jepaflow.tasks.data.files.parallel import Unreadable, attempt, in_threads
from jepaflow.tasks.data.modality import DROP_REASONS, Block, Layout, Modality, Unusable, as_float


@dataclass(frozen=True, slots=True)
class Surveyed:
    file: File
    stamp: list[int]
    digest: str
    header: list[Any]
    reading: Sequence[Any] = ()


def stamp_of(parts: list[Path]) -> list[int]:
    """The change time is there because copying tools put the modification time back."""
    return [number for stat in map(Path.stat, parts) for number in (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)]


def survey_files(files: list[File], modality: Modality, memo: Path) -> tuple[list[Surveyed], dict[File, str]]:
    """The files that could be read, and why the others could not."""
    known = json.loads(memo.read_text()) if memo.exists() else {}

    def remembered(file: File) -> Surveyed | None:
        entry = known.get(str(file.path), [])
        unchanged = entry and attempt(lambda: stamp_of(modality.parts(file.path))) == entry[0]
        unchanged = unchanged and entry[3:] == modality.reading(file.path)
        return Surveyed(file, entry[0], entry[1], entry[2], entry[3:]) if unchanged else None

    def look(file: File) -> Surveyed:
        parts = modality.parts(file.path)
        stamp, header, reading = stamp_of(parts), modality.survey(file.path), modality.reading(file.path)
        return Surveyed(file, stamp, name_of(*map(digest_of, parts), *reading), header, reading)

    found: dict[File, Surveyed | Unreadable | None] = {file: remembered(file) for file in files}
    new = [file for file, result in found.items() if result is None]
    found.update(zip(new, in_threads(lambda file: attempt(lambda: look(file)), new), strict=True))
    surveyed = [result for result in found.values() if isinstance(result, Surveyed)]
    if new:
        memo.parent.mkdir(parents=True, exist_ok=True)
        entries = {str(each.file.path): [each.stamp, each.digest, each.header, *each.reading] for each in surveyed}
        write_atomically(memo, json.dumps(entries))
    return surveyed, {file: str(result) for file, result in found.items() if isinstance(result, Unreadable)}


FILES_PER_PACK = 50_000  # the most work that a kill can lose
NAMES = "names.json"
EXTRA = np.dtype("<f4")  # of a modality's own columns, and of no other field
SPARE = "spare"  # the format has at least one such column


def index_dtype(modality: Modality, layout: Layout) -> np.dtype:
    """One sample: its row in the pack, the fields of its Block, and each channel's mean of x and of x²."""
    whole = [(name, "<i8") for name in ("row", "id", "origin")]
    extras = [(name, EXTRA) for name in modality.columns(layout) or [SPARE]]
    moments = ("moments", "<f8", (2, len(layout.spec.channels)))
    return np.dtype([*whole, ("start_seconds", "<f8"), *extras, ("dropped", "u1"), moments])


def extra_columns(dtype: np.dtype) -> list[str]:
    return [name for name in dtype.names or () if dtype[name] == EXTRA]


@dataclass(frozen=True, slots=True)
class Decoded:
    """One file's samples. Of the windows that it dropped, `index` holds the first for each reason."""

    pack: Path
    index: np.ndarray
    dropped: dict[str, int]
    skipped: str | None
    remarks: Sequence[str] = ()
    names: Sequence[str] = ()

    @property
    def kept(self) -> int:
        return len(self.index) - len(self.dropped)


@dataclass(frozen=True)
class Decoding:
    by_digest: dict[str, Decoded]
    unreadable: dict[File, str]
    fresh: int


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Fill a folder out of sight, and move it to `path` once all of it is on disk. The caller holds a lock."""
    partial = path.with_name(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        yield partial
        for written in partial.iterdir():
            with written.open("rb") as file:
                os.fsync(file.fileno())
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def decode_files(files: list[Surveyed], modality: Modality, layout: Layout, packs: Path) -> Decoding:
    """Decode those of the files that no pack holds yet."""
    folder = packs / name_of(layout.model_dump(mode="json"))
    digests = {surveyed.digest for surveyed in files}
    failed: dict[str, str] = {}
    with locked(folder / ".lock"):
        known = _read_packs(folder, digests)
        new = list({surveyed.digest: surveyed for surveyed in files if surveyed.digest not in known}.values())
        for start in range(0, len(new), FILES_PER_PACK):
            failed |= _write_pack(new[start : start + FILES_PER_PACK], modality, layout, folder)
        known = _read_packs(folder, digests) if new else known
    unreadable = {surveyed.file: failed[surveyed.digest] for surveyed in files if surveyed.digest in failed}
    return Decoding(known, unreadable, len(new) - len(failed))


def _read_packs(folder: Path, digests: set[str]) -> dict[str, Decoded]:
    known = {}
    for pack in sorted(folder.glob("pack-*")):
        entries = json.loads((pack / "files.json").read_text())
        if wanted := digests & entries.keys():
            index, samples = np.load(pack / "index.npy"), pack / f"{pack.name}.bin"
            names = json.loads((pack / NAMES).read_text()) if (pack / NAMES).exists() else {}
            for digest in wanted:
                start, stop, dropped, skipped, *remarks = entries[digest]
                known[digest] = Decoded(samples, index[start:stop], dropped, skipped, remarks, names.get(digest, ()))
    return known


def _write_pack(files: list[Surveyed], modality: Modality, layout: Layout, folder: Path) -> dict[str, str]:
    """Returns why files failed, by digest. A failure is not stored: it may be a matter of permissions."""
    name = f"pack-{uuid.uuid4().hex[:16]}"
    failed, entries, indexes, count = {}, {}, [], 0
    with new_folder(folder / name) as partial, (partial / f"{name}.bin").open("wb") as out:
        writer = _Writer(out, modality, layout)
        for surveyed, result in zip(files, in_threads(writer.add, files), strict=True):
            if isinstance(result, Unreadable):
                failed[surveyed.digest] = str(result)
                continue
            index, dropped, skipped, remarks = result
            entries[surveyed.digest] = [count, count + len(index), dropped, skipped, *remarks]
            indexes.append(index)
            count += len(index)
        np.save(partial / "index.npy", joined(indexes, writer.dtype))
        (partial / "files.json").write_text(json.dumps(entries))
        if names := {digest: writer.names[digest] for digest in entries if digest in writer.names}:
            (partial / NAMES).write_text(json.dumps(names))
    if not entries:
        shutil.rmtree((folder / name).rename(folder / ".partial"))
    return failed


def joined(indexes: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """np.concatenate compares the fields of every pair of arrays, which takes longer than decoding a thumbnail."""
    return np.frombuffer(bytearray().join(index.tobytes() for index in indexes), dtype)


class _Writer:
    """Appends the blocks of several files as they come, so that no file has to fit in memory."""

    def __init__(self, out: IO[bytes], modality: Modality, layout: Layout) -> None:
        self.out, self.modality, self.layout = out, modality, layout
        self.dtype = index_dtype(modality, layout)
        self.extras = extra_columns(self.dtype)
        self.lock = threading.Lock()
        self.rows = 0
        self.names: dict[str, list[str]] = {}

    def add(self, surveyed: Surveyed) -> tuple[np.ndarray, dict[str, int], str | None, list[str]] | Unreadable:
        path, indexes = surveyed.file.path, []
        dropped: Counter[str] = Counter()
        remarks: dict[str, None] = {}
        blocks = self._blocks(path)
        # Only decoding is attempted: a full disk is not the file's fault.
        while isinstance(step := attempt(lambda: next(blocks, None)), Block):
            indexes.append(self._append(step, dropped))
            remarks |= dict.fromkeys(step.remarks)
            if step.names:
                self.names.setdefault(surveyed.digest, []).extend(step.names)
        if isinstance(step, Unreadable):
            return step
        if attempt(lambda: stamp_of(self.modality.parts(path))) != surveyed.stamp:
            return Unreadable("it changed while it was being read")
        return joined(indexes, self.dtype), dict(dropped), step, list(remarks)

    def _blocks(self, path: Path) -> Iterator[Block | str]:
        try:
            yield from self.modality.decode(path, self.layout)
        except Unusable as reason:
            yield str(reason)

    def _append(self, block: Block, dropped: Counter[str]) -> np.ndarray:
        index = np.zeros(len(block.x), self.dtype)
        index["id"], index["origin"], index["dropped"] = block.ids, block.origins, block.dropped
        index["start_seconds"] = block.start_seconds
        for name in self.extras:
            index[name] = block.extras.get(name, np.nan)
        stored = index["dropped"] == 0
        for row in np.flatnonzero(~stored):
            reason = DROP_REASONS[index["dropped"][row]]
            stored[row] = reason not in dropped
            dropped[reason] += 1
        x, index = block.x[stored], index[stored]
        if len(x):
            values = as_float(x).reshape(*x.shape[:2], -1)
            index["moments"][:, 0], index["moments"][:, 1] = values.mean(2), np.square(values).mean(2)
        with self.lock:
            self.out.write(x.tobytes())
            index["row"] = np.arange(self.rows, self.rows + len(x))
            self.rows += len(x)
        return index
