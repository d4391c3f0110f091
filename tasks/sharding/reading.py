"""Reading a folder of shards: each is checked against the manifest, and what is damaged is rebuilt from the others."""

import errno
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import BinaryIO

from jepaflow.tasks.sharding.folders import Source
from jepaflow.tasks.sharding.manifest import (
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    Manifest,
    ShardError,
    first_problem,
    parse_manifest,
)
from jepaflow.tasks.sharding.parity import block_bytes, data_blocks, parity_blocks
from jepaflow.tasks.sharding.specs import WeightsDigest, chunks

MAX_THREADS = 4  # so many hash faster than a disk reads
MIN_THREAD_BYTES = 2 << 20  # less is hashed sooner than a thread starts
LOST = (errno.ENOENT, errno.EIO)  # gone, or on a bad sector; any other error says nothing about the shard


def _bad_manifest(folder: Source, reason: str) -> ShardError:
    return ShardError(f"{folder.locate(MANIFEST_NAME)}: unusable manifest ({reason}).", (MANIFEST_NAME,))


def _size(file: BinaryIO) -> int:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


def read_manifest(folder: Source, ref: str | None = None) -> Manifest:
    try:
        with folder.open(MANIFEST_NAME, MAX_MANIFEST_BYTES + 1) as file:
            if (size := _size(file)) > MAX_MANIFEST_BYTES:
                raise ValueError(f"it is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
            manifest = parse_manifest(file.read(size))
    except FileNotFoundError as error:
        raise _bad_manifest(folder, "it is missing") from error
    except ValueError as error:
        raise _bad_manifest(folder, first_problem(error)) from error
    if ref not in (None, manifest.ref):
        raise _bad_manifest(folder, "it is not the one that the ref names")
    return manifest


class ShardReader(ExitStack):
    """Holds open the shards that it found intact, so that it reads the very files that it checked.

    Unless `hashing`, it checks only their sizes and headers. `tensor_bytes` still notices any other damage, but cannot
    say where it is.
    """

    def __init__(self, folder: Source, manifest: Manifest, *, hashing: bool = True) -> None:
        super().__init__()
        self.folder, self.manifest, self._hashing = folder, manifest, hashing
        self._files: dict[int, BinaryIO] = {}
        self._damaged: set[int] = set()

    def _open_if_intact(self, index: int) -> BinaryIO | None:
        name, size = self.manifest.names[index], self.manifest.sizes[index]
        try:
            file = self.enter_context(self.folder.open(name, size + 1))
            if _size(file) != size:
                return None
            if not self._hashing:
                header = self.manifest.headers[index].content if index < len(self.manifest.data) else b""
                return file if file.read(len(header)) == header else None
            digest = hashlib.sha256()
            for _, step in chunks(0, size):
                digest.update(file.read(step))
        except OSError as error:
            if isinstance(error, FileNotFoundError) or error.errno in LOST:
                return None
            raise
        return file if digest.hexdigest() == self.manifest.sums[index] else None

    def _examine(self, indices: Iterable[int]) -> None:
        unknown = sorted(set(indices) - self._files.keys() - self._damaged)
        quick = not self.folder.remote and (not self._hashing or max(self.manifest.sizes) < MIN_THREAD_BYTES)
        with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as pool:
            for index, file in zip(unknown, (map if quick else pool.map)(self._open_if_intact, unknown), strict=True):
                if file is None:
                    self._damaged.add(index)
                else:
                    self._files[index] = file

    def intact(self) -> dict[str, BinaryIO]:
        """The shards that are as the manifest says, by name, each at its start."""
        self._examine(range(len(self.manifest.names)))
        for file in self._files.values():
            file.seek(0)
        return {self.manifest.names[index]: file for index, file in sorted(self._files.items())}

    def check(self) -> tuple[str, ...]:
        """The names of all lost or damaged shards. ShardError if they are more than the parity can rebuild."""
        self._examine(range(len(self.manifest.names)))
        damaged = tuple(self.manifest.names[index] for index in sorted(self._damaged))
        if len(damaged) > len(self.manifest.parity):
            raise ShardError(
                f"{self.folder.locate('')}: lost or damaged: {', '.join(damaged)}. "
                f"The parity can rebuild {len(self.manifest.parity)}; restore the others from a copy.",
                damaged,
            )
        return damaged

    def rebuild(self, targets: Mapping[str, BinaryIO]) -> None:
        """Write the shards of these names from the intact ones. Call `check` first."""
        manifest = self.manifest
        data, parity = len(manifest.data), len(manifest.parity)
        survivors = dict(sorted(self._files.items())[:data])
        digests = {manifest.names.index(name): hashlib.sha256() for name in targets}
        for file in survivors.values():
            file.seek(0)
        for offset, size in chunks(0, max(manifest.sizes), block_bytes(data)):
            blocks = data_blocks({index: file.read(size) for index, file in survivors.items()}, data, parity, size)
            if max(digests) >= data:
                blocks += parity_blocks(blocks, parity)
            for index, digest in digests.items():
                block = blocks[index][: max(0, manifest.sizes[index] - offset)]
                digest.update(block)
                targets[manifest.names[index]].write(block)
        if any(digest.hexdigest() != manifest.sums[index] for index, digest in digests.items()):
            message = f"{self.folder.locate('')}: the parity does not rebuild {', '.join(targets)}."
            raise ShardError(message, tuple(targets))

    def recover(self, scratch: Callable[[], BinaryIO]) -> tuple[str, ...]:
        """Make every data shard readable. Damaged ones are rebuilt into scratch files, and their names returned."""
        self._examine(range(len(self.manifest.data)))
        lost = [index for index in range(len(self.manifest.data)) if index not in self._files]
        targets = {}
        if lost:
            self.check()
            targets = {self.manifest.names[index]: self.enter_context(scratch()) for index in lost}
            self.rebuild(targets)
            self._files.update(zip(lost, targets.values(), strict=True))
        return tuple(targets)

    def tensor_bytes(self) -> Iterator[tuple[str, int, bytes]]:
        """(name, offset, bytes) of every tensor, after `recover`. Trust none of it until the iteration has ended."""
        digest = WeightsDigest(self.manifest.tensors)
        for name in digest.names:
            for run in self.manifest.tensors[name].runs():
                file = self._files[run.shard]
                file.seek(self.manifest.headers[run.shard].offsets[name] + run.in_piece)
                for offset, size in chunks(run.in_tensor, run.size):
                    chunk = file.read(size)
                    digest.update(chunk)
                    yield name, offset, chunk
        if digest.hexdigest() != self.manifest.weights_hash:
            raise _bad_manifest(self.folder, "its weights_hash is not that of the tensors")
