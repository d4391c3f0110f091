"""The content-addressed store of weights and updates: a folder of shards for each ref."""

import io
import re
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from jepaflow.configs.sharding import ShardingConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.retries import Outage
from jepaflow.tasks.sharding.bundles import MAX_BUNDLE_BYTES, bundled
from jepaflow.tasks.sharding.folders import DiskFolder, Folder, Source
from jepaflow.tasks.sharding.manifest import MANIFEST_NAME, SHA256_PATTERN, Manifest, ShardError
from jepaflow.tasks.sharding.objects import ObjectFolder, Objects
from jepaflow.tasks.sharding.reading import LOST, ShardReader, read_manifest
from jepaflow.tasks.sharding.specs import Bytes
from jepaflow.tasks.sharding.tensors import TORCH_DTYPES, as_raw, bytes_of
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

    def __init__(self, url: str, patience: float | None = None) -> None:
        """`url` is a folder's path or a URL. `patience` is the seconds to wait out an outage, if not the usual."""
        self.url = url
        on_disk = "://" not in url or url.startswith("file://")
        self._root = Path(url.removeprefix("file://")).absolute() if on_disk else Objects(url, patience)

    def _folder(self, ref: str) -> Folder:
        if not _is_ref(ref):
            raise ShardError(f"{ref!r:.80} is not a ref: a ref is 64 lower-case hexadecimal digits.")
        return DiskFolder(self._root / ref) if isinstance(self._root, Path) else ObjectFolder(self._root, ref)

    def _entries(self) -> list[str]:
        """Refs that have a folder, finished or not."""
        if isinstance(self._root, Path):
            return sorted(filter(_is_ref, (path.name for path in self._root.glob("*"))))
        return sorted(filter(_is_ref, {path.partition("/")[0] for path in self._root.sizes()}))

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
        # The hash of the weights proves them. Hashing each shard too is needed only to find a damaged one.
        try:
            return self._read(manifest, hashing=False)
        except (ShardError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in LOST:
                raise
        return self._read(manifest, hashing=True)

    def _read(self, manifest: Manifest, *, hashing: bool) -> Stored:
        with ShardReader(self._folder(manifest.ref), manifest, hashing=hashing) as reader:
            rebuilt = reader.recover(io.BytesIO)  # first, so that only sizes that real files back are allocated
            tensors = {
                name: torch.empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype], device="cpu")
                for name, spec in manifest.tensors.items()
            }
            views = {name: bytes_of(tensor) for name, tensor in tensors.items()}
            for name, offset, chunk in reader.tensor_bytes():
                views[name][offset : offset + len(chunk)] = chunk
        return Stored(tensors, manifest.metadata, rebuilt)

    def copy(self, ref: str, target: "Store", max_bytes: int | None = None) -> None:
        target.add(self._folder(ref), self.manifest(ref), max_bytes)

    def bundle(self, ref: str) -> bytes | None:
        """None if it is too large for one."""
        manifest = self.manifest(ref)
        return bundled(self._folder(ref), manifest) if manifest.stored_bytes < MAX_BUNDLE_BYTES else None

    def add(self, source: Source, manifest: Manifest, max_bytes: int | None = None) -> None:
        """File by file. A damaged shard is left out, for whoever reads the copy to rebuild or report."""
        folder = self._folder(ref := manifest.ref)
        if max_bytes is not None and manifest.stored_bytes > max_bytes:
            raise ShardError(f"{ref}: it has {manifest.stored_bytes:,} bytes, over the limit of {max_bytes:,}.")
        with ShardReader(source, manifest) as reader, folder.claimed():
            intact = reader.intact()
            with folder.writing(list(intact)) as files:
                for shard, file in zip(intact.values(), files, strict=True):
                    shutil.copyfileobj(shard, file)
            with folder.writing([MANIFEST_NAME]) as (file,):
                file.write(manifest.content)

    def manifest(self, ref: str) -> Manifest:
        return read_manifest(self._folder(ref), ref)

    def verify(self, ref: str) -> tuple[str, ...]:
        """The names of lost or damaged shards, parity included. ShardError if they are too many to rebuild."""
        with ShardReader(self._folder(ref), self.manifest(ref)) as reader:
            return reader.check()

    def exists(self, ref: str) -> bool:
        return _is_ref(ref) and self._folder(ref).size(MANIFEST_NAME) is not None

    def refs(self) -> list[str]:
        if isinstance(self._root, Path):
            return [ref for ref in self._entries() if self.exists(ref)]
        return sorted(filter(_is_ref, (path.removesuffix(f"/{MANIFEST_NAME}") for path in self._root.sizes())))

    def remove(self, ref: str) -> None:
        """The manifest goes first, so a kill leaves only what `sweep` drops. An absent ref is no error."""
        self._folder(ref).remove(MANIFEST_NAME)

    def sweep(self) -> None:
        """Drop what killed or failed writers left behind. Live writers are not disturbed."""
        for ref in self._entries():
            self._folder(ref).sweep(MANIFEST_NAME)

    def size(self) -> int:
        """The bytes of everything under the URL."""
        if isinstance(self._root, Path):
            return sum(path.stat().st_size for path in self._root.rglob("*") if path.is_file())
        return sum(self._root.sizes().values())

    def clear(self) -> None:
        """Remove everything under the URL, stores inside it too."""
        if isinstance(self._root, Objects):
            self._root.remove(self._root.sizes())
        elif self._root.exists():
            shutil.rmtree(self._root)

    def read_shard(self, ref: str, index: int) -> bytes:
        manifest = self.manifest(ref)
        with self._folder(ref).open(manifest.names[index], manifest.sizes[index]) as file:
            return file.read()

    def write_shard(self, ref: str, index: int, content: bytes | bytearray) -> None:
        """Unchecked: for fault injection."""
        with self._folder(ref).writing([self.manifest(ref).names[index]]) as (file,):
            file.write(content)

    def shard_paths(self, ref: str) -> list[str]:
        """Of the data shards, then of the parity shards: paths for a folder, and otherwise URLs."""
        return [self._folder(ref).locate(name) for name in self.manifest(ref).names]


def check_store(url: str, key: str = "sharding.store") -> None:
    """Try every kind of access, without waiting, so that a wrong URL or key is an error before any work is done."""
    probe = Store(f"{url}/probe-{uuid.uuid4().hex}", patience=0)
    try:
        probe.get(probe.put({"probe": torch.zeros(1)}, ShardingConfig(shards=1, parity=0)))
        probe.clear()
    except OSError as error:
        advice = "Check the URL"
        if url.startswith("s3"):
            other = "that the bucket exists" if isinstance(error, FileNotFoundError) else "the AWS_* credentials"
            advice = f"Check {'AWS_ENDPOINT_URL' if isinstance(error, Outage) else other}"
        raise InputError(f"{key}: {url} cannot be used. {str(error).rstrip('.')}. {advice}.") from None
