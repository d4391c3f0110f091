"""Sources at a URL, through fsspec. Each is mirrored in the cache, and then read like any folder."""

import json
import posixpath
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import fsspec

from jepaflow.configs.data import SourceConfig, TableConfig, is_url
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import locked, replacing, write_atomically
from jepaflow.tasks.data.cache.hashing import name_of
from jepaflow.tasks.data.files.parallel import in_threads

# What a file system says of a file that changes with its content.
VERSION_KEYS = ("size", "ETag", "etag", "mtime", "LastModified", "Last-Modified", "last_modified", "updated", "blob_id")
COPY_BYTES = 8 << 20


def with_local_paths(config: SourceConfig, mirrors: Path) -> SourceConfig:
    def table(value: Any) -> Any:
        if isinstance(value, TableConfig):
            return value.model_copy(update={"path": table(value.path)})
        return "".join(_mirror(value, mirrors)) if isinstance(value, str) and is_url(value) else value

    paths = [config.source] if isinstance(config.source, str) else config.source or ()
    source = tuple(mirrored(path, mirrors) for path in paths)
    return config.model_copy(update={"source": source, "labels": table(config.labels), "group": table(config.group)})


def mirrored(path: str, mirrors: Path) -> str:
    """A local path as it is. For a URL with a `*`, a folder of the files that it matches."""
    return _mirror(path, mirrors)[0] if is_url(path) else path


def _mirror(url: str, mirrors: Path) -> tuple[str, str]:
    """An up-to-date copy, and the URL's pattern within it. New and changed files are fetched, and gone ones removed."""
    try:
        system, root = fsspec.url_to_fs(url, skip_instance_cache=True)
        if url.startswith("file://"):
            return root, ""
        if star := re.search(r"(^|/)[^/]*\*", root):  # the copy has the folder that the pattern starts from
            base, pattern = root[: star.start()], "/" + root[star.end(1) :]
            found = system.glob(root, detail=True)
        else:
            base, pattern = root.rstrip("/"), ""
            single = bool(posixpath.splitext(root)[1]) and system.isfile(root)
            found = {root: system.info(root)} if single else system.find(root, detail=True)
        above, name = posixpath.split(base)
        copy = (
            mirrors
            / name_of(url if pattern else url.replace(base, above).rstrip("/"))
            / (unquote(name).lstrip(".") or "root")
        )
        files = {path: info for path, info in found.items() if info["type"] == "file" and not path.endswith("/")}
        if not files:
            raise FileNotFoundError("no file is there")
        with locked(copy.parent / ".lock"):
            _update(system, files, base, copy, copy.parent / f".{name_of(url)}.json")
    except Exception as error:  # each file system has its own
        raise InputError(
            f"{url}: cannot be read ({str(error) or type(error).__name__}). Check the URL, and the credentials in the "
            "environment. s3:// needs jepaflow[s3]."
        ) from error
    return str(copy), pattern


def _update(system: Any, files: dict[str, Any], base: str, copy: Path, record: Path) -> None:
    before = json.loads(record.read_text()) if record.exists() else {}
    quoted = "http" in system.protocol

    def fetch(path: str) -> tuple[str, str]:
        relative = path.removeprefix(base).strip("/")
        relative = unquote(relative) if quoted else relative
        if ".." in relative.split("/"):
            raise ValueError(f"{path!r} leads out of its folder")
        info = files[path] if files[path].get("size") is not None else system.info(path)  # a web page lists no sizes
        target, version = copy / relative, name_of([str(info.get(key)) for key in VERSION_KEYS])
        if before.get(relative) != version or not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as out, system.open(path, "rb", **({"block_size": 0} if quoted else {})) as source:
                while block := source.read(COPY_BYTES):
                    out.write(block)
        return relative, version

    now = dict(in_threads(fetch, files))
    for relative in before.keys() - now.keys():
        (copy / relative).unlink(missing_ok=True)
    write_atomically(record, json.dumps(now))
