"""The files under a path, without the clutter that operating systems leave."""

import os
import re
import unicodedata
from collections.abc import Iterator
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
