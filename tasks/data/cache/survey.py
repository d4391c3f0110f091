"""A first look at a source's files: a digest of each and what its header says, remembered while it is unchanged."""

import json
from dataclasses import dataclass
from pathlib import Path

from jepaflow.configs.support.files import write_atomically
from jepaflow.tasks.data.cache.hashing import digest_of, name_of
from jepaflow.tasks.data.files.listing import File
from jepaflow.tasks.data.files.parallel import Unreadable, attempt, in_threads
from jepaflow.tasks.data.modality import Modality


@dataclass(frozen=True, slots=True)
class Surveyed:
    file: File
    stamp: list[int]
    digest: str
    header: list[int]


def stamp_of(parts: list[Path]) -> list[int]:
    """The change time is there because copying tools put the modification time back."""
    return [number for stat in map(Path.stat, parts) for number in (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)]


def survey_files(files: list[File], modality: Modality, memo: Path) -> tuple[list[Surveyed], dict[File, str]]:
    """The files that could be read, and why the others could not."""
    known = json.loads(memo.read_text()) if memo.exists() else {}

    def remembered(file: File) -> Surveyed | None:
        entry = known.get(str(file.path), [])
        unchanged = entry and attempt(lambda: stamp_of(modality.parts(file.path))) == entry[0]
        return Surveyed(file, *entry) if unchanged else None

    def look(file: File) -> Surveyed:
        parts = modality.parts(file.path)
        stamp, header = stamp_of(parts), modality.survey(file.path)
        return Surveyed(file, stamp, name_of(*map(digest_of, parts)), header)

    found: dict[File, Surveyed | Unreadable | None] = {file: remembered(file) for file in files}
    new = [file for file, result in found.items() if result is None]
    found.update(zip(new, in_threads(lambda file: attempt(lambda: look(file)), new), strict=True))
    surveyed = [result for result in found.values() if isinstance(result, Surveyed)]
    if new:
        memo.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(memo, json.dumps({str(s.file.path): [s.stamp, s.digest, s.header] for s in surveyed}))
    return surveyed, {file: str(result) for file, result in found.items() if isinstance(result, Unreadable)}
