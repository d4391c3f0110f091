"""Where things lie in the store that the coordinator and its sites share. Each folder has one writer.

shelves/release             the coordinator's jepaflow release, for `site check`
shelves/SHELF/REF/          weights, from the coordinator
sites/NAME/orders/ID        a request, for as long as the coordinator waits for it
sites/NAME/answers/ID       its response
sites/NAME/answers/ID.out/  the tensors that the response names
"""

import contextlib
import importlib.metadata
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from jepaflow.configs.support.files import write_atomically
from jepaflow.tasks.remote.protocol import MAX_MESSAGE_BYTES
from jepaflow.tasks.sharding.objects import Objects
from jepaflow.tasks.sharding.store import Store


def pause_after(waited: float, longest: float) -> float:
    """Seconds until the next look. It adds at most a tenth to a wait, and a long wait costs few requests."""
    return min(max(0.1, waited / 10), longest)


class SiteFolder:
    """One site's folder. Paths are below it."""

    def __init__(self, url: str, site: str, patience: float | None = None) -> None:
        self.url = f"{url.rstrip('/')}/sites/{site}"
        self._objects = _objects(self.url, patience)

    def read(self, path: str) -> bytes | None:
        try:
            return self._objects.read(path, MAX_MESSAGE_BYTES)
        except FileNotFoundError:
            return None

    def write(self, path: str, content: bytes) -> None:
        self._objects.write({path: content})

    def paths(self) -> list[str]:
        return sorted(self._objects.sizes())

    def remove(self, paths: Iterable[str]) -> None:
        self._objects.remove(paths)

    def outputs(self, request: str, patience: float | None = None) -> Store:
        return Store(f"{self.url}/answers/{request}.out", patience)


def shared_store(url: str, shelf: str, patience: float | None = None) -> Store:
    return Store(f"{url.rstrip('/')}/shelves/{shelf}", patience)


def publish_release(url: str) -> None:
    _objects(f"{url.rstrip('/')}/shelves", None).write({"release": importlib.metadata.version("jepaflow").encode()})


def coordinator_release(url: str) -> str | None:
    """Unsigned, so only for a message. None before the first run, and under a coordinator of release 0.1.0."""
    try:
        return _objects(f"{url.rstrip('/')}/shelves", 0).read("release", 40).decode(errors="replace")
    except OSError:
        return None


def _objects(url: str, patience: float | None) -> "_Files | Objects":
    return _Files(Path(url.removeprefix("file://"))) if url.startswith("file://") else Objects(url, patience)


class _Files:
    """A shared folder in the place of a bucket. fsspec's own would let a reader see half a message."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def read(self, path: str, most: int) -> bytes:
        with (self._root / path).open("rb") as file:
            return file.read(most)

    def write(self, contents: Mapping[str, bytes]) -> None:
        for path, content in contents.items():
            (self._root / path).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._root / path, content)

    def sizes(self) -> list[str]:
        found = (Path(folder, name) for folder, _, names in os.walk(self._root) for name in names)
        return [path.relative_to(self._root).as_posix() for path in found]

    def remove(self, paths: Iterable[str]) -> None:
        for path in map(Path, paths):
            (self._root / path).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # not empty yet
                for folder in path.parents[:-2]:
                    (self._root / folder).rmdir()
