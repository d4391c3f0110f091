"""Writing files so that a crash leaves the old one or the new one, and locking them between processes."""

import fcntl
import json
import math
import os
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def locked(path: Path, *, wait: bool = True, shared: bool = False) -> Iterator[None]:
    """The kernel frees the lock when its holder dies. Without `wait`, a lock in use raises BlockingIOError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:  # NFS gives a shared lock only on a file that is open for reading
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        yield


def is_locked(path: Path, *, by_readers: bool = False) -> bool:
    """Whether somebody holds the lock exclusively or, with `by_readers`, at all."""
    try:
        with locked(path, wait=False, shared=not by_readers):
            return False
    except BlockingIOError:
        return True


def is_damaged(database: Path) -> bool:
    """Of an SQLite file. This reads all of it."""
    try:
        with closing(sqlite3.connect(database)) as connection:
            return connection.execute("pragma quick_check(1)").fetchone() != ("ok",)
    except sqlite3.DatabaseError as error:
        return error.sqlite_errorname.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def strict_json(value: Any) -> str:
    """JSON that any parser reads: a number that is not finite becomes null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=2, allow_nan=False, default=str)
