"""The files under a path, without operating systems' clutter; and which folders are splits like `train`."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from jepaflow.configs.support.errors import InputError

CLUTTER = frozenset(
    {"__macosx", "icon\r", "__pycache__", "lost+found", "@eadir", "#recycle", "@recycle", "#snapshot"}
    | {"$recycle.bin", "recycler", "system volume information", "thumbs.db", "desktop.ini"}
)
# `.a.png.Xy12Zq` becomes `a.png`. Other hidden files are clutter, but this one is worth a note.
RSYNC_NAME = re.compile(r"\.[^._].*\.\w{2,4}\.[A-Za-z0-9]{6}")


@dataclass(frozen=True, slots=True)
class File:
    """`name` is what users see, and `folders` are those between the source and the file."""

    path: Path
    name: str
    folders: tuple[str, ...] = ()


def as_text(name: str) -> str:
    """A file's name in one Unicode form, with bytes that are not UTF-8 escaped."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def suffix_of(path: Path) -> str:
    """The lower-case extension, looking past `.gz`."""
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[1]  # noqa: PTH122 (Path is slow by the million)


def list_files(source: Path, prefix: str = "") -> list[File]:
    """A file alone, or all under a folder in sorted path order."""
    if source.is_file():
        return [File(source, prefix + as_text(source.name))]
    if not source.is_dir():
        raise InputError(f"{source}: no such file or folder.")
    return sorted(_walk(source, (), prefix, frozenset()), key=lambda file: file.name)


def _walk(folder: Path, folders: tuple[str, ...], prefix: str, above: frozenset[Path]) -> Iterator[File]:
    real = folder.resolve()
    if real in above:  # a link back to a folder that we are already in
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise InputError(f"{folder}: cannot be listed ({error.strerror}).") from error
    for entry in entries:
        hidden = entry.name.startswith((".", "~$")) and not (RSYNC_NAME.fullmatch(entry.name) and entry.is_file())
        if hidden or entry.name.lower() in CLUTTER:
            continue
        name, path = as_text(entry.name), folder / entry.name
        if entry.is_dir():
            yield from _walk(path, (*folders, name), prefix, above | {real})
        elif entry.is_file() or not path.exists():  # a broken link is reported later; a pipe is never opened
            yield File(path, prefix + "/".join((*folders, name)), folders)


SPLIT_NAME = re.compile(
    r"(?P<before>.*[-_ ])?(?P<word>train|test|val|dev|eval)(ing|id|idation)?([-_ ]?(set|data|images|split|\d+))?"
)
Folders = tuple[str, ...]


def split_word(folder: str) -> str | None:
    found = SPLIT_NAME.fullmatch(folder.casefold())
    return found["word"] if found else None


def without_splits(paths: Collection[Folders]) -> dict[Folders, Folders]:
    """Folders like `train` and `test_set` are not classes; the vehicle `train` is."""
    within: dict[Folders, set[str]] = defaultdict(set)
    for path in paths:
        for depth, folder in enumerate(path):
            within[path[:depth]].add(folder)
    words = {above: set(map(split_word, folders)) for above, folders in within.items()}

    def is_split(path: Folders) -> bool:
        found, beside = SPLIT_NAME.fullmatch(path[-1].casefold()), words[path[:-1]]
        if not found:
            return False
        if len(beside - {None}) > 1 or len(within[path[:-1]]) == 1:
            return True
        return not found["before"] and (found["word"] != "train" or path in within)  # alone among classes

    return {path: tuple(name for end, name in enumerate(path, 1) if not is_split(path[:end])) for path in paths}
