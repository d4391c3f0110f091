"""Which files hold images, and which reader each has."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from jepaflow.tasks.data.files.listing import File, suffix_of
from jepaflow.tasks.data.images import shards
from jepaflow.tasks.data.images.pixels import Pictures

# A pattern for the end of a file's name, and the module whose `read` (and `labels`, if it has them) handles it.
PICTURE_READERS = {
    r"\.(jpe?g|jpe|jfif|a?png|bmp|gif|webp|avif|p[bgpn]m|jp2|j2k|tga|hei[cf])": "picture",
    r"\.(tiff?|svs)": "tiff",
    r"\.(dcm|dicom|ima)": "dicom",
}
VOLUME_READERS = {r"\.nii(\.gz)?": "nifti"}
ARRAY_READERS = {r"\.np[yz]": "npy", r"(idx\d?[-.]ubyte|\.idx\d?)(\.gz)?": "idx", r"\.bin": "cifar"}
READERS = PICTURE_READERS | VOLUME_READERS | ARRAY_READERS
TAR, PARQUET = re.compile(r"\.(tar(\.gz)?|tgz)$", re.IGNORECASE), re.compile(r"\.parquet$", re.IGNORECASE)

# DICOM files go by any name, such as IM0001 or 1.2.840.7. Those with a common extension are not looked into.
COMMON_EXTENSION = re.compile(r"\.(txt|jsonl?|xml|[ct]sv|xlsx|ya?ml|md|html?|pdf|np[yz]|mat|hea|zip|tar|parquet)")
# After the preamble, or, in a file without one, the first tag of its first group.
DICOM_START = re.compile(rb".{128}DICM|\x08\x00[\x00\x05\x08\x16]\x00|\x02\x00[\x00\x01]\x00", re.DOTALL)


def select(files: list[File]) -> list[File]:
    """Arrays and shards count only where there are no pictures: beside those, they are embeddings, masks or copies."""
    readers = [_reader_name(file.path) for file in files]
    arrays = set(ARRAY_READERS.values())
    if pictures := [file for file, reader in zip(files, readers, strict=True) if reader and reader not in arrays]:
        return pictures
    found = [file for file, reader in zip(files, readers, strict=True) if reader]
    found = [file for file in found if "labels" not in file.path.name.lower() or suffix_of(file.path) == ".npz"]
    return found or [file for file in files if is_shard(file.path) and not _is_table(file.path)]


def is_shard(path: Path) -> bool:
    return bool(TAR.search(path.name) or PARQUET.search(path.name))


def is_collection(path: Path) -> bool:
    """Whether a file's images have nothing to do with each other, unlike a volume's slices or a slide's tiles."""
    return is_shard(path) or bool(_by_ending(path.name, ARRAY_READERS))


def read(path: Path) -> Iterator[tuple[str, Pictures]]:
    """A file's images, in parts of one size. A shard's parts have a name, which follows the shard's own."""
    if not is_shard(path):
        found = _module(_reader_name(path) or "picture").read(path)
        yield from (("", part) for part in ([found] if isinstance(found, Pictures) else found))
        return
    for member in shards.tar_members(path, _is_picture) if TAR.search(path.name) else shards.parquet_members(path):
        tiff = member.content.startswith((b"II", b"MM"))
        reader = "dicom" if DICOM_START.match(member.content) else "tiff" if tiff else "picture"
        with naming(member.name):
            yield member.name, _module(reader).read(member)


@contextmanager
def naming(part: str) -> Iterator[None]:
    """Says which of a shard's images an error is about."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise ValueError(f"{part.lstrip('/')}: {error}") if part else error from None


def array_labels(path: Path) -> dict[str, np.ndarray]:
    reader = _by_ending(path.name, ARRAY_READERS)
    return _module(reader).labels(path) if reader else {}


def shard_columns(path: Path) -> dict[str, list[Any]]:
    """What a shard holds beside its images, with a cell for each."""
    return shards.tar_columns(path, _is_picture) if TAR.search(path.name) else shards.parquet_columns(path)


def _is_picture(name: str) -> bool:
    return bool(_by_ending(name, PICTURE_READERS))


def _is_table(path: Path) -> bool:
    import pyarrow.parquet as parquet

    with suppress(OSError, ValueError):  # a damaged file is named when it is read
        return bool(PARQUET.search(path.name)) and not shards.image_column(parquet.read_schema(path))
    return False


def _by_ending(name: str, readers: dict[str, str]) -> str | None:
    name = name.lower()
    return next((module for ending, module in readers.items() if re.search(f"(?:{ending})$", name)), None)


def _reader_name(path: Path) -> str | None:
    reader = _by_ending(path.name, READERS)
    if reader or COMMON_EXTENSION.fullmatch(suffix_of(path)) or path.name.upper() == "DICOMDIR":
        return reader
    with suppress(OSError), path.open("rb") as file:
        return "dicom" if DICOM_START.match(file.read(132)) else None
    return None


@cache
def _module(name: str) -> ModuleType:
    return importlib.import_module(f"jepaflow.tasks.data.images.{name}")
