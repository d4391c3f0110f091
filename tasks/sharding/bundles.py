"""A small set of shards as one object: its manifest, a line break, then each shard in the manifest's order.

A request to an object store costs more than a megabyte does, so sites send small updates like this.
"""

import io
from typing import BinaryIO

from jepaflow.tasks.sharding.folders import Source
from jepaflow.tasks.sharding.manifest import MANIFEST_NAME, Manifest
from jepaflow.tasks.sharding.reading import ShardReader, read_manifest

MAX_BUNDLE_BYTES = 32 << 20  # above this, requests are a small part of the cost, and separate shards travel at once


def bundled(source: Source, manifest: Manifest) -> bytes:
    """Zeros take a damaged shard's place, for whoever reads the bundle to rebuild or report."""
    with ShardReader(source, manifest) as reader:
        intact = reader.intact()
        sizes = dict(zip(manifest.names, manifest.sizes, strict=True))
        shards = [intact[name].read() if name in intact else bytes(size) for name, size in sizes.items()]
    return b"".join([manifest.content, b"\n", *shards])


class Bundle:
    """A Source. `where` is for messages. ShardError unless it begins with the manifest of this ref."""

    remote = False

    def __init__(self, content: bytes, ref: str, where: str) -> None:
        self._content, self._where = content, where
        end = max(content.find(b"\n"), 0)
        self._spans = {MANIFEST_NAME: slice(end)}
        self.manifest, start = read_manifest(self, ref), end + 1
        for name, size in zip(self.manifest.names, self.manifest.sizes, strict=True):
            self._spans[name] = slice(start, start := start + size)

    def locate(self, name: str) -> str:
        return f"{self._where}/{name}"

    def open(self, name: str, most: int) -> BinaryIO:
        return io.BytesIO(self._content[self._spans[name]])
