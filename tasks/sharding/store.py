"""The content-addressed store of weights and updates: a folder of shards for each ref."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from torch import Tensor

from jepaflow.configs.errors import InputError
from jepaflow.configs.sharding import ShardingConfig
from jepaflow.tasks.sharding.folders import DiskFolder, Folder, ObjectFolder
from jepaflow.tasks.sharding.manifest import MANIFEST_NAME, SHA256_PATTERN, Manifest, ShardError
from jepaflow.tasks.sharding.raw import TORCH_DTYPES, as_raw, bytes_of
from jepaflow.tasks.sharding.reading import ShardReader, read_manifest
from jepaflow.tasks.sharding.specs import Bytes
from jepaflow.tasks.sharding.writing import write_shards

__all__ = ["Manifest", "ShardError", "Store", "Stored"]


@dataclass(frozen=True)
class Stored:
    """`rebuilt` names the data shards that were lost or damaged, and came from parity."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    rebuilt: tuple[str, ...]


def _is_ref(text: object) -> bool:
    return isinstance(text, str) and re.fullmatch(SHA256_PATTERN, text) is not None


class Store:
    """Safe for many processes, and for a kill at any moment: a ref exists only once its manifest has landed."""

    def __init__(self, url: str) -> None:
        self.url = url
        if "://" not in url:  # to fsspec, "::" in a folder's name would chain file systems
            self._filesystem, self._root = LocalFileSystem(), str(Path(url).absolute())
            return
        try:
            self._filesystem, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"{url}: this store cannot be opened ({error}). For S3: pip install s3fs") from error

    def _folder(self, ref: str) -> Folder:
        if not _is_ref(ref):
            raise ShardError(f"{ref!r:.80} is not a ref: a ref is 64 lower-case hexadecimal digits.")
        if isinstance(self._filesystem, LocalFileSystem):
            return DiskFolder(Path(self._root, ref))
        return ObjectFolder(self._filesystem, f"{self._root.rstrip('/')}/{ref}")

    def _entries(self) -> list[str]:
        """Refs that have a folder, finished or not."""
        try:
            paths = self._filesystem.ls(self._root, detail=False)
        except FileNotFoundError:
            return []
        return sorted(filter(_is_ref, (path.rstrip("/").rpartition("/")[2] for path in paths)))

    def put(
        self, tensors: Mapping[str, Tensor], layout: ShardingConfig, metadata: Mapping[str, str] | None = None
    ) -> str:
        """Returns the ref once everything is durable. Every file is written anew, which heals a damaged copy."""
        shards: list[list[Bytes]] = [[] for _ in range(layout.shards + layout.parity)]
        notes = dict(sorted((metadata or {}).items()))
        manifest = write_shards(*as_raw(tensors), layout, notes, [blocks.append for blocks in shards])
        folder = self._folder(manifest.ref)
        with folder.claimed():
            with folder.writing(manifest.names) as files:
                for file, blocks in zip(files, shards, strict=True):
                    file.writelines(blocks)
            with folder.writing([MANIFEST_NAME]) as (file,):
                file.write(manifest.content)
        return manifest.ref

    def get(self, ref: str) -> Stored:
        """Contiguous CPU tensors, each with memory of its own. Reading never changes the store."""
        manifest = self.manifest(ref)
        if foreign := {spec.dtype for spec in manifest.tensors.values()} - TORCH_DTYPES.keys():
            raise ShardError(f"{ref}: torch has no dtype {min(foreign)}.", (MANIFEST_NAME,))
        with ShardReader(self._folder(ref), manifest) as reader:
            rebuilt = reader.recover(io.BytesIO)  # first, so that only sizes that real files back are allocated
            tensors = {
                name: torch.empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype], device="cpu")
                for name, spec in manifest.tensors.items()
            }
            views = {name: bytes_of(tensor) for name, tensor in tensors.items()}
            for name, offset, chunk in reader.tensor_bytes():
                views[name][offset : offset + len(chunk)] = chunk
        return Stored(tensors, manifest.metadata, rebuilt)

    def manifest(self, ref: str) -> Manifest:
        return read_manifest(self._folder(ref), ref)

    def verify(self, ref: str) -> tuple[str, ...]:
        """The names of lost or damaged shards, parity included. ShardError if they are too many to rebuild."""
        with ShardReader(self._folder(ref), self.manifest(ref)) as reader:
            return reader.check()

    def exists(self, ref: str) -> bool:
        return _is_ref(ref) and self._folder(ref).size(MANIFEST_NAME) is not None

    def refs(self) -> list[str]:
        return [ref for ref in self._entries() if self.exists(ref)]

    def remove(self, ref: str) -> None:
        """The manifest goes first, so a kill leaves only what `sweep` drops. An absent ref is no error."""
        self._folder(ref).remove(MANIFEST_NAME)

    def sweep(self) -> None:
        """Drop what killed or failed writers left behind. Live writers are not disturbed."""
        for ref in self._entries():
            self._folder(ref).sweep(MANIFEST_NAME)

    def shard_paths(self, ref: str) -> list[str]:
        """Of the data shards, then of the parity shards: paths for a folder, and otherwise URLs."""
        return [self._folder(ref).locate(name) for name in self.manifest(ref).names]
