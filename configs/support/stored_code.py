"""A model's own copy of the user's code, so that it still loads when their files have changed or gone."""

import hashlib
from pathlib import Path

from jepaflow.configs.schema import Config
from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.own_code import files_of, own_code, short_name
from jepaflow.configs.support.workspace import Workspace

PARTS = ("encoder", "objective")


def store_code(config: Config, destination: Path) -> None:
    """Writes nothing for a model whose code is ours, or installed."""
    for part in PARTS:
        if name := own_code(config).get(f"model.{part}"):
            _write({within: path.read_bytes() for within, path in files_of(name).items()}, destination / part)


def with_stored_code(config: Config, stored: Path) -> Config:
    """The config, naming that copy. It is kept in the cache, since `stored` may be a download that is soon gone."""
    names = {}
    for part in PARTS:
        source = stored / part
        if files := {path.relative_to(source): path.read_bytes() for path in sorted(source.rglob("*.py"))}:
            folder = Workspace.current().cache / "code" / hashlib.sha256(repr(files).encode()).hexdigest()[:32]
            _write(files, folder)
            names[part] = f"{folder}/{short_name(getattr(config.model, part))}"
    return config.model_copy(update={"model": config.model.model_copy(update=names)})


def _write(files: dict[Path, bytes], folder: Path) -> None:
    for within, content in files.items():
        (folder / within).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / within, content)
