"""Many image files in one: Parquet as Hugging Face writes it, and WebDataset's tar. Both are streamed."""

import io
import json
import posixpath
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from jepaflow.configs.support.text import listed
from jepaflow.tasks.data.files.listing import CLUTTER, as_text, split_word

MAX_MEMBER_BYTES = 1 << 30
MAX_SIDECAR_BYTES = 1 << 20
BATCH_ROWS = 64
NAME_COLUMN = "(name)"
SIDECARS = (".cls", ".json")


@dataclass(frozen=True)
class Member:
    """`name` follows the shard's own in its sample's."""

    name: str
    content: bytes

    def open(self, mode: str, /) -> IO[bytes]:
        return io.BytesIO(self.content)


def parquet_members(path: Path) -> Iterator[Member]:
    import pyarrow.parquet as parquet

    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        column = image_column(file.schema_arrow)
        if column is None:
            raise ValueError(f"it has no column of image files, only {listed(file.schema_arrow.names, 8)}")
        batches = file.iter_batches(BATCH_ROWS, columns=[column], use_threads=False)
        for row, cell in enumerate(cell for batch in batches for cell in batch.column(0).to_pylist()):
            if not (content := cell.get("bytes") if isinstance(cell, dict) else cell):
                raise ValueError(f"row {row} has no image in it")
            yield Member(f"[{row}]", content)


def image_column(schema: Any) -> str | None:
    """Bytes, alone or beside a path. Of several, the first with a name like `image`, since another may be a mask."""
    found = [field.name for field in schema if "binary" in str(field.type) and "list" not in str(field.type)]
    return min(found, key=lambda name: name.lower() not in ("image", "img", "jpg", "png"), default=None)


def parquet_columns(path: Path) -> dict[str, list[Any]]:
    """The other columns, with the names of classes that Hugging Face keeps in the schema. Its -1 is no label."""
    import pyarrow.parquet as parquet

    schema = parquet.read_schema(path)
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    wanted = [field.name for field in schema if not any(word in str(field.type) for word in ("binary", "struct"))]
    columns = parquet.read_table(path, columns=wanted).to_pydict()
    for name, cells in columns.items():
        if classes := isinstance(features.get(name), dict) and features[name].get("names"):
            names = dict(enumerate(classes))
            columns[name] = [names.get(cell) for cell in cells]
    return {NAME_COLUMN: [f"[{row}]" for row in range(parquet.read_metadata(path).num_rows)], **columns}


def tar_members(path: Path, is_image: Callable[[str], object]) -> Iterator[Member]:
    with tarfile.open(path) as archive:
        for entry in _images(archive, is_image):
            yield Member(_name(entry), _content(archive, entry))


def tar_columns(path: Path, is_image: Callable[[str], object]) -> dict[str, list[Any]]:
    """`a.cls` holds the label of `a.jpg`, and `a.json` any columns. Without those, folders are classes."""
    with tarfile.open(path) as archive:
        images = _images(archive, is_image)
        stems = [posixpath.splitext(entry.name)[0] for entry in images]
        rows: dict[str, dict[str, Any]] = {stem: {} for stem in stems}
        for entry in archive:
            stem, suffix = posixpath.splitext(entry.name)
            if suffix in SIDECARS and stem in rows and entry.isfile():
                text = _content(archive, entry, MAX_SIDECAR_BYTES).decode("utf-8-sig")
                cells = text.strip() if suffix == ".cls" else json.loads(text)
                rows[stem] |= cells if isinstance(cells, dict) else {"label": cells}
    headings = dict.fromkeys(heading for row in rows.values() for heading in row)
    folders = [as_text(posixpath.basename(posixpath.dirname(stem))) for stem in stems]
    columns = {heading: [rows[stem].get(heading) for stem in stems] for heading in headings}
    if not headings and 1 < len(set(folders)) < len(folders) and not any(map(split_word, set(folders))):
        columns = {"label": list(folders)}
    return {NAME_COLUMN: list(map(_name, images)), **columns}


def _name(entry: tarfile.TarInfo) -> str:
    return "/" + as_text(posixpath.normpath(entry.name).lstrip("/"))


def _images(archive: tarfile.TarFile, is_image: Callable[[str], object]) -> list[tarfile.TarInfo]:
    """Beside `a.jpg`, an `a.seg.png` or `a.depth.png` is no sample of its own."""

    def is_clutter(name: str) -> bool:
        return any(part.startswith(".") or part.lower() in CLUTTER for part in posixpath.normpath(name).split("/"))

    found = [entry for entry in archive if entry.isfile() and is_image(entry.name) and not is_clutter(entry.name)]
    if not found:
        raise ValueError("it holds no image files")
    stems = {entry.name: posixpath.splitext(entry.name) for entry in found}
    keys = {stem for stem, _ in stems.values()}
    parts = ((entry, posixpath.splitext(stems[entry.name][0])) for entry in found)
    return [entry for entry, (key, part) in parts if not (part[1:].isalpha() and key in keys)]


def _content(archive: tarfile.TarFile, entry: tarfile.TarInfo, most: int = MAX_MEMBER_BYTES) -> bytes:
    if entry.size > most:
        raise ValueError(f"{as_text(entry.name)} in it is past the limit of {most >> 20:,} MiB")
    file = archive.extractfile(entry)
    return file.read() if file else b""
