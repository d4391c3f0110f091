"""A safetensors file to a folder of shards and back, streamed: memory does not grow with the file."""

import os
import re
import tempfile
from pathlib import Path

from jepaflow.configs.sharding import ShardingConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.sharding.folders import DiskFolder
from jepaflow.tasks.sharding.header import build_header, read_header
from jepaflow.tasks.sharding.manifest import MANIFEST_NAME, Manifest, first_problem, shard_names
from jepaflow.tasks.sharding.reading import ShardReader, read_manifest
from jepaflow.tasks.sharding.writing import write_shards

OUR_FILES = re.compile(r"manifest\.json|data-\d{3}\.safetensors|parity-\d{3}\.bin")


def _refuse_shard_name(file: Path, directory: Path) -> None:
    if file.resolve().parent == directory.resolve() and OUR_FILES.fullmatch(file.resolve().name):
        raise InputError(f"{file}: in this folder, that name belongs to the shards. Choose another.")


def _refuse_file_as_folder(directory: Path) -> None:
    if any(path.exists() and not path.is_dir() for path in (directory, *directory.parents)):
        raise InputError(f"{directory}: a file is in the way of this folder. Choose another.")


def split(source: Path, directory: Path, layout: ShardingConfig) -> Manifest:
    """The folder may hold other files, but no manifest: a finished set of shards is never overwritten."""
    if not source.is_file():
        raise InputError(f"{source}: no such file. Name a .safetensors file.")
    _refuse_shard_name(source, directory)
    _refuse_file_as_folder(directory)
    with source.open("rb") as file:
        before = os.fstat(file.fileno())
        try:
            header = read_header(file, before.st_size)
        except ValueError as error:
            raise InputError(f"{source}: not a readable safetensors file ({first_problem(error)}).") from error

        def read(name: str, offset: int, size: int) -> bytes:
            return os.pread(file.fileno(), size, header.offsets[name] + offset)

        folder = DiskFolder(directory)
        folder.drop_partials()
        with folder.claimed(alone=True):
            if os.path.lexists(directory / MANIFEST_NAME):
                raise InputError(f"{directory}: already holds a {MANIFEST_NAME}. Choose a new folder, or remove it.")
            with folder.writing(shard_names(layout.shards, layout.parity)) as shards:
                manifest = write_shards(header.specs, read, layout, header.metadata, [shard.write for shard in shards])
                after = os.fstat(file.fileno())
                if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                    raise InputError(f"{source}: changed while it was read. Split it once it is complete.")
            with folder.writing([MANIFEST_NAME]) as (manifest_file,):
                manifest_file.write(manifest.content)
    return manifest


def _reader(directory: Path) -> ShardReader:
    if not directory.is_dir() or not any(OUR_FILES.fullmatch(path.name) for path in directory.iterdir()):
        raise InputError(f"{directory}: not a folder of shards. Name one that `jepaflow shards split` wrote.")
    folder = DiskFolder(directory)
    return ShardReader(folder, read_manifest(folder))


def verify(directory: Path) -> tuple[Manifest, tuple[str, ...]]:
    """With the names of the lost or damaged shards, as in `repair` and `join`."""
    with _reader(directory) as reader:
        return reader.manifest, reader.check()


def repair(directory: Path) -> tuple[Manifest, tuple[str, ...]]:
    with _reader(directory) as reader:
        if damaged := reader.check():
            folder = DiskFolder(directory)
            folder.drop_partials()
            with folder.claimed(), folder.writing(damaged) as files:
                reader.rebuild(dict(zip(damaged, files, strict=True)))
        return reader.manifest, damaged


def join(directory: Path, target: Path) -> tuple[Manifest, tuple[str, ...]]:
    """The shards stay as they are, and the target appears only once its tensors have the manifest's weights_hash."""
    if target.is_dir():
        raise InputError(f"{target}: is a folder. Name the .safetensors file to write.")
    _refuse_shard_name(target, directory)
    _refuse_file_as_folder(target.parent)
    with _reader(directory) as reader:
        damaged = reader.check()
        target.parent.mkdir(parents=True, exist_ok=True)
        reader.recover(lambda: tempfile.TemporaryFile(dir=target.parent))  # noqa: SIM115
        header = build_header(reader.manifest.tensors, reader.manifest.metadata)
        with DiskFolder(target.parent).writing([target.name]) as (file,):
            file.write(header.content)
            for name, offset, chunk in reader.tensor_bytes():
                if offset == 0:
                    file.seek(header.offsets[name])
                file.write(chunk)
        return reader.manifest, damaged
