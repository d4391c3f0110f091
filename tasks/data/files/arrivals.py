"""Files that are still being written, which an unattended run leaves for next time."""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from jepaflow.configs.data import SourceConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import counted, listed, printable
from jepaflow.tasks.data.files.listing import RSYNC_NAME, File, as_text
from jepaflow.tasks.data.files.parallel import Unreadable, attempt
from jepaflow.tasks.data.labels.label_files import STORED_LABELS, named_tables, record_label_files, shared_label_files
from jepaflow.tasks.data.labels.matching import Names
from jepaflow.tasks.data.labels.tables import DamagedTable, read_table
from jepaflow.tasks.data.modality import Modality

# How long a stalled copy is given to finish. After that, a file that cannot be read is damaged.
FRESH_SECONDS = 600
# Browsers, downloaders and SFTP clients end a name so; programs that must keep the extension put it before that.
TEMPORARY_MARK = re.compile(r"\.(part|partial|filepart|tmp|temp|crdownload|download)(\.\w+)?$", re.IGNORECASE)


class StillArriving(InputError):
    """So much is being written that there is no point in a run now."""


def parts_of(file: File, modality: Modality) -> list[Path]:
    """A record's files, as far as its header can be read yet."""
    parts = attempt(lambda: modality.parts(file.path))
    return parts if isinstance(parts, list) else [file.path]


def is_fresh(parts: Iterable[Path]) -> bool:
    return _age(map(_stamp, parts)) < FRESH_SECONDS


def is_temporary(file: File) -> bool:
    return bool(RSYNC_NAME.fullmatch(file.path.name) or TEMPORARY_MARK.search(file.path.name))


def unfinished_files(
    config: SourceConfig, files: list[File], others: list[File], modality: Modality, settle_seconds: float
) -> set[File]:
    """The sample files to leave, and the tables of single records. Raises StillArriving for any other table, since a
    run with half of its labels or groups would be evaluated on the wrong samples."""
    shared, own = shared_label_files(config, files, others), record_label_files(config)
    parts = {path: [path] for path in (*shared, *own)} | {file.path: parts_of(file, modality) for file in files}
    changing = _growing(parts, settle_seconds)
    for path in shared:
        if path in changing or (
            is_fresh([path]) and _is_cut_short(path, named_tables(config).get(str(path)), files, modality)
        ):
            fix = " If it holds no labels or groups, set data.labels." * (config.labels == "auto")
            raise StillArriving(f"{printable(str(path))}: is still being written.{fix}")
    unfinished = {File(path, as_text(path.name)) for path in own if path in changing}
    names = Names([file.name for file in files], prefixes=True)
    for table in list(unfinished):
        if not any(name in names for name in own.values()):  # the parts of one table
            raise StillArriving(f"{printable(str(table.path))}: is still being written.")
        unfinished |= {files[place] for place in names.find(own[table.path])[1]}
    # A finished file may be called `engine.part.png`, so such a name counts only while it is fresh.
    marked = (file for file in files if is_temporary(file) or any(map(TEMPORARY_MARK.search, file.folders)))
    unfinished |= {file for file in marked if is_fresh(parts[file.path])}
    return unfinished | {file for file in files if file.path in changing}


def _is_cut_short(path: Path, encoding: str | None, files: list[File], modality: Modality) -> bool:
    if STORED_LABELS.fullmatch(path.name):
        beside = (file.path for file in files if file.path.parent == path.parent)
        return any(isinstance(attempt(partial(modality.own_labels, array)), Unreadable) for array in beside)
    try:
        read_table(path, encoding=encoding)
    except InputError as error:
        return isinstance(error, DamagedTable)
    return False


def _growing(parts: Mapping[Path, list[Path]], settle_seconds: float) -> set[Path]:
    """Those that change again before they have been still for so long. Only a recent change costs a wait."""
    stamps = {path: list(map(_stamp, files)) for path, files in parts.items()}
    recent = {path: stamp for path, stamp in stamps.items() if _age(stamp) < settle_seconds}
    if recent:
        time.sleep(settle_seconds - min(settle_seconds, *map(_age, recent.values())))
    return {path for path, stamp in recent.items() if list(map(_stamp, parts[path])) != stamp}


def arrival_notes(files: Iterable[File]) -> list[str]:
    names = sorted({file.path: file.name for file in files}.values())
    note = f"Left for next time: {counted(len(names), 'file')} still being written ({listed(names, 20)})"
    return [note] if names else []


def _stamp(path: Path) -> tuple[int, int] | None:
    """The change time, since copying tools put the modification time back; and the size."""
    with contextlib.suppress(OSError):
        stat = os.stat(path)  # noqa: PTH116 (Path is slow by the million)
        return stat.st_ctime_ns, stat.st_size
    return None


def _age(stamps: Iterable[tuple[int, int] | None]) -> float:
    """Seconds since the last change; 0 where a file server's clock is ahead."""
    return max(0.0, time.time() - max((stamp[0] for stamp in stamps if stamp), default=0) / 1e9)
