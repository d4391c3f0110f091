"""The folder of one set of shards, on a disk or in an object store. Its files appear whole or not at all."""

import errno
import fcntl
import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol

PARTIAL = ".shard-partial"


class Source(Protocol):
    remote: bool  # opening a file waits for the network

    def locate(self, name: str) -> str:
        """The path or URL of a file."""

    def open(self, name: str, most: int) -> BinaryIO:
        """At least the first `most` bytes. FileNotFoundError unless there is a plain file of this name."""


class Folder(Source, Protocol):
    def size(self, name: str) -> int | None:
        """None unless there is a plain file of this name."""

    def writing(self, names: Sequence[str]) -> AbstractContextManager[list[BinaryIO]]:
        """Files that take these names, durably, once the block ends without an error."""

    def claimed(self) -> AbstractContextManager[None]:
        """Create the folder, and keep sweepers out of it during the block."""

    def remove(self, first: str) -> None:
        """Remove the file `first`, then everything."""

    def sweep(self, marker: str) -> None:
        """Drop what dead writers left: partial files, and everything if `marker` never landed."""


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


class DiskFolder:
    remote = False

    def __init__(self, path: Path) -> None:
        self.path = path

    def locate(self, name: str) -> str:
        return str(self.path / name)

    def size(self, name: str) -> int | None:
        try:
            status = (self.path / name).stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def open(self, name: str, most: int) -> BinaryIO:
        if self.size(name) is None:  # a pipe would block
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.locate(name))
        return (self.path / name).open("rb")

    @contextmanager
    def writing(self, names: Sequence[str]) -> Iterator[list[BinaryIO]]:
        partials = [self.path / f".{name[:40]}.{uuid.uuid4().hex[:8]}{PARTIAL}" for name in names]
        try:
            with ExitStack() as stack:
                files: list[BinaryIO] = [stack.enter_context(partial.open("xb")) for partial in partials]
                yield files
                for file in files:
                    file.flush()
                for file in files:
                    os.fsync(file.fileno())
            for partial, name in zip(partials, names, strict=True):
                partial.replace(self.path / name)
        except BaseException:
            for partial in partials:
                partial.unlink(missing_ok=True)
            raise
        _sync_folder(self.path)

    @contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        """The kernel frees the lock when its holder dies. FileNotFoundError if the folder went meanwhile."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, mode)
            if not os.path.samestat(os.fstat(descriptor), self.path.stat()):
                raise FileNotFoundError(self.path)
            yield
        finally:
            os.close(descriptor)

    @contextmanager
    def claimed(self, *, alone: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            while True:  # a sweeper may take the empty folder before it is locked
                with suppress(FileExistsError):
                    self.path.mkdir(parents=True)
                with suppress(FileNotFoundError):
                    stack.enter_context(self._locked(fcntl.LOCK_EX if alone else fcntl.LOCK_SH))
                    break
                if self.path.is_symlink():
                    raise FileNotFoundError(errno.ENOENT, "Broken link", str(self.path))
            yield
            _sync_folder(self.path.parent)

    def remove(self, first: str) -> None:
        with suppress(FileNotFoundError), self._locked(fcntl.LOCK_EX):
            (self.path / first).unlink(missing_ok=True)
            shutil.rmtree(self.path)

    def drop_partials(self) -> None:
        """Unless a live writer has claimed the folder."""
        with suppress(FileNotFoundError, BlockingIOError), self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
            for partial in self.path.glob(f".*.????????{PARTIAL}"):
                partial.unlink()

    def sweep(self, marker: str) -> None:
        self.drop_partials()
        with suppress(FileNotFoundError, BlockingIOError), self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
            if self.size(marker) is None:
                shutil.rmtree(self.path)
