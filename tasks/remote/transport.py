"""Where things lie in the store that the coordinator and its sites share. Each folder has one writer.

shelves/release                   the coordinator's jepaflow release, for `site check`
shelves/SHELF/REF/                weights, from the coordinator
shelves/SHELF/bundles             empty: this coordinator reads bundles, which that of release 0.1.0 does not
sites/NAME/orders/ID              a request, for as long as the coordinator waits for it
sites/NAME/answers/ID             its response
sites/NAME/answers/ID.bundle      the tensors that the response names, if they are small
sites/NAME/answers/ID.out/REF/    or else
"""

import contextlib
import importlib.metadata
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from jepaflow.configs.support.files import write_atomically
from jepaflow.tasks.remote.protocol import MAX_MESSAGE_BYTES
from jepaflow.tasks.sharding.bundles import MAX_BUNDLE_BYTES, Bundle
from jepaflow.tasks.sharding.objects import Objects
from jepaflow.tasks.sharding.store import Store


def pause_after(waited: float, longest: float) -> float:
    """Seconds until the next look. It adds at most a tenth to a wait, and a long wait costs few requests."""
    return min(max(0.1, waited / 10), longest)


class SiteFolder:
    """One site's folder. Paths are below it."""

    def __init__(self, url: str, site: str, patience: float | None = None) -> None:
        self.url = f"{url.rstrip('/')}/sites/{site}"
        self._objects, self._patience = _objects(self.url, patience), patience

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

    def send(self, request: str, store: Store, ref: str, *, bundle: bool) -> None:
        """The tensors of the response to a request."""
        if bundle and (content := store.bundle(ref)):
            self.write(f"answers/{request}.bundle", content)
        else:
            store.copy(ref, self._outputs(request))

    def fetch(self, request: str, ref: str, store: Store, max_bytes: int) -> None:
        """What `send` sent, in either form."""
        try:
            content = self._objects.read(path := f"answers/{request}.bundle", MAX_BUNDLE_BYTES)
        except FileNotFoundError:
            self._outputs(request).copy(ref, store, max_bytes)
        else:
            bundle = Bundle(content, ref, f"{self.url}/{path}")
            store.add(bundle, bundle.manifest, max_bytes)

    def _outputs(self, request: str) -> Store:
        return Store(f"{self.url}/answers/{request}.out", self._patience)


def _shelves(url: str) -> str:
    return f"{url.rstrip('/')}/shelves"


def shared_store(url: str, shelf: str, patience: float | None = None) -> Store:
    return Store(f"{_shelves(url)}/{shelf}", patience)


def open_shelf(url: str, shelf: str) -> Store:
    """Tells the sites this coordinator's release, and that it reads bundles."""
    notes = {"release": importlib.metadata.version("jepaflow").encode(), f"{shelf}/bundles": b""}
    _objects(_shelves(url), None).write(notes)
    return shared_store(url, shelf)


def reads_bundles(url: str, shelf: str) -> bool:
    return _note(url, f"{shelf}/bundles") is not None


def coordinator_release(url: str) -> str | None:
    """Unsigned, so only for a message. None before the first run, and under a coordinator of release 0.1.0."""
    return _note(url, "release")


def _note(url: str, path: str) -> str | None:
    try:
        return _objects(_shelves(url), 0).read(path, 40).decode(errors="replace")
    except OSError:  # a site may not list the shelves, so S3 refuses it an absent object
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
