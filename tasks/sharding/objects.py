"""An object store, such as S3, through fsspec. Every call waits out an outage."""

import io
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

import fsspec

from jepaflow.configs.support.credentials import without_credentials
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.retries import Outage, Result, retry_on_outage

ABANDONED_SECONDS = 3600  # object stores have no locks; no writer pauses for so long between two files
# The waiting is ours: botocore's and s3fs's own retries would multiply it, in silence.
S3_OPTIONS = {"config_kwargs": {"retries": {"total_max_attempts": 1}, "connect_timeout": 5, "read_timeout": 60}}


class Objects:
    """The objects under a URL, by their paths below it. `patience` is in seconds, if not the usual."""

    def __init__(self, url: str, patience: float | None = None) -> None:
        self.url, self.patience = url.rstrip("/"), patience
        is_s3 = url.startswith(("s3://", "s3a://"))
        try:
            self._filesystem, root = fsspec.url_to_fs(url, use_listings_cache=False, **(S3_OPTIONS if is_s3 else {}))
        except (ImportError, ValueError) as error:
            advice = 'S3 needs an extra: pip install ".[s3]"' if is_s3 else f"it cannot be opened ({error})"
            raise InputError(without_credentials(f"{url}: {advice}.")) from None
        if is_s3:
            self._filesystem.retries = 1
        self._root = root.rstrip("/")

    def size(self, path: str) -> int | None:
        """None unless there is an object at this path."""
        try:
            info = self._ask(lambda: self._filesystem.info(self._full(path)))
        except FileNotFoundError:
            return None
        return info["size"] if info["type"] == "file" else None

    def read(self, path: str, most: int | None = None) -> bytes:
        """The object, or its first `most` bytes."""

        def fetch() -> bytes:
            try:
                return self._filesystem.cat_file(self._full(path), end=most)
            except OSError as error:
                if "InvalidRange" in str(error.__cause__):  # S3's answer for any part of an empty object
                    return b""
                raise

        return b"" if most == 0 else self._ask(fetch)

    def write(self, contents: Mapping[str, bytes]) -> None:
        """All at once. Each appears whole or not at all."""
        self._ask(lambda: self._filesystem.pipe({self._full(path): content for path, content in contents.items()}))

    def sizes(self, prefix: str = "") -> dict[str, int]:
        """Of every object below a folder's path."""
        found = self._ask(lambda: self._filesystem.find(self._full(prefix), detail=True))
        inside = f"{self._root}/"
        return {path.removeprefix(inside): info["size"] for path, info in found.items() if path.startswith(inside)}

    def modified(self, path: str) -> float:
        return self._ask(lambda: self._filesystem.modified(self._full(path))).timestamp()

    def remove(self, paths: Iterable[str]) -> None:
        """An absent object is no error."""
        for path in paths:
            with suppress(FileNotFoundError):
                self._ask(lambda: self._filesystem.rm_file(self._full(path)))  # noqa: B023 (called at once)

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}".rstrip("/")

    def _ask(self, call: Callable[[], Result]) -> Result:
        try:
            return retry_on_outage(f"The store at {self.url}", call, self.patience)
        except (Outage, FileNotFoundError):
            raise
        except Exception as error:  # of any library, with any errno: none may pass for a damaged shard
            kind = PermissionError if isinstance(error, PermissionError) else OSError
            raise kind(without_credentials(f"The store at {self.url} refused: {error}")) from None


class ObjectFolder:
    """A Folder in an object store."""

    remote = True

    def __init__(self, objects: Objects, path: str) -> None:
        self.objects, self.path = objects, path

    def locate(self, name: str) -> str:
        return f"{self.objects.url}/{self.path}/{name}"

    def size(self, name: str) -> int | None:
        return self.objects.size(f"{self.path}/{name}")

    def open(self, name: str, most: int) -> BinaryIO:
        return io.BytesIO(self.objects.read(f"{self.path}/{name}", most))

    @contextmanager
    def writing(self, names: Sequence[str]) -> Iterator[list[BinaryIO]]:
        files = [io.BytesIO() for _ in names]
        yield list(files)
        self.objects.write({f"{self.path}/{name}": file.getvalue() for name, file in zip(names, files, strict=True)})

    @contextmanager
    def claimed(self) -> Iterator[None]:
        yield

    def remove(self, first: str) -> None:
        self.objects.remove(sorted(self.objects.sizes(self.path), key=lambda path: path != f"{self.path}/{first}"))

    def sweep(self, marker: str) -> None:
        if self.size(marker) is None:
            last_written = max(map(self.objects.modified, self.objects.sizes(self.path)), default=0)
            if time.time() - last_written > ABANDONED_SECONDS:
                self.remove(marker)
