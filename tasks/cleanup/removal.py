"""Removing old runs, and the prepared data that only they used."""

import contextlib
import json
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError, refuse_later
from jepaflow.configs.support.files import locked
from jepaflow.configs.support.workspace import RunFolder, Workspace
from jepaflow.models.frozen.store import frozen_needed, frozen_path
from jepaflow.tasks.cleanup.skipping import readable_summary, skips
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.tracking.client import ignoring, mlflow_client

DAY = 86_400
LIVE, REGISTERED, RESUMABLE, RECENT = "is running", "has a registered model", "can be resumed", "is recent"
ELSEWHERE, UNREADABLE = "registered a model in another MLflow", "has a summary that cannot be read"


class Removal(Value):
    """`kept` gives the reason for each run that stays."""

    removed: list[str]
    kept: dict[str, str]
    freed_bytes: int


def remove_runs(workspace: Workspace, named: Sequence[str], days: float, dry_run: bool) -> Removal:
    """The `named` runs, resumable or not; without any, whatever ended more than `days` ago and is not needed."""
    folders = list(dict.fromkeys(map(workspace.find_run, named))) or [*workspace.runs(), *skips(workspace)]
    if not folders:
        return Removal(removed=[], kept={}, freed_bytes=0)
    with locked(workspace.lock("gc")), _cache_if_free(workspace) as free:
        reasons = {folder: _reason_to_keep(folder, days, bool(named)) for folder in folders}
        kept = {folder.id: reason for folder, reason in reasons.items() if reason}
        if named and kept:
            raise InputError(f"run {min(kept)} {kept[min(kept)]}, so nothing was removed.")
        doomed = [folder for folder in folders if folder.id not in kept]
        unused = _unused_data(workspace, doomed) if free else []
        freed = sum(map(_own_bytes, [*(folder.path for folder in doomed), *unused]))
        freed += sum(Store(folder.url).size() for folder in doomed if folder.url)
        if not dry_run:
            for folder in doomed:
                _remove_run(folder, workspace)
            for path in unused:
                _discard(path, workspace)
            shutil.rmtree(workspace.path / "trash", ignore_errors=True)
    return Removal(removed=[folder.id for folder in doomed], kept=kept, freed_bytes=freed)


@contextlib.contextmanager
def _cache_if_free(workspace: Workspace) -> Iterator[bool]:
    """A sweep, or a run that has no folder yet, may need any of it."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(workspace.lock("cache"), wait=False))
            free = True
        except BlockingIOError:
            free = False
        yield free


def _reason_to_keep(folder: RunFolder, days: float, named: bool) -> str | None:
    trained = folder.start.exists()
    if trained and folder.is_live():
        return LIVE
    if trained and mlflow_client().search_model_versions(f"run_id = '{folder.id}'"):
        return REGISTERED
    summary = readable_summary(folder)
    if summary and summary.model_uri and not _is_tracked_here(folder):
        return ELSEWHERE
    if named:
        return None
    if not summary and folder.summary.exists():
        return UNREADABLE
    if not summary or not summary.finished:
        return RESUMABLE
    return RECENT if time.time() - folder.summary.stat().st_mtime < days * DAY else None


def _is_tracked_here(folder: RunFolder) -> bool:
    with ignoring("RESOURCE_DOES_NOT_EXIST"):
        return bool(mlflow_client().get_run(folder.id))
    return False


def _remove_run(folder: RunFolder, workspace: Workspace) -> None:
    """The folder goes last, so that a removal that is cut short is done again."""
    with locked(folder.lock, wait=False):
        if folder.start.exists():
            with ignoring("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):  # tracked elsewhere, or deleted
                mlflow_client().delete_run(folder.id)
        if folder.url:
            Store(folder.url).clear()
        _discard(folder.path, workspace)


def _discard(path: Path, workspace: Workspace) -> None:
    """By renaming, so that nobody ever sees half of it."""
    trash = workspace.path / "trash" / str(time.monotonic_ns())
    trash.mkdir(parents=True)
    shutil.move(path, trash)


def _unused_data(workspace: Workspace, doomed: Sequence[RunFolder]) -> list[Path]:
    """Each source's latest prepared folder stays, and so does whatever is outside the cache."""
    cache = workspace.cache.resolve()
    latest = {pointer.parents[1] / "prepared" / pointer.read_text() for pointer in cache.glob("v*/sources/*")}
    try:
        needed = _data_of(set(workspace.runs()) - set(doomed)) | latest
        unused = _data_of(folder for folder in doomed if folder.start.exists()) - needed
        # A prepared folder that a config gave as its source is the user's.
        configs = "".join(folder.config.read_text() for folder in workspace.runs())
    except (OSError, ValueError, KeyError):  # a damaged or later run may need any of it
        return []
    ours = (path for path in unused if path.is_relative_to(cache) or path.is_relative_to(workspace.frozen.resolve()))
    return sorted(path for path in ours if path.parent.name != "prepared" or path.name not in configs)


def _data_of(folders: Iterable[RunFolder]) -> set[Path]:
    """Their selections, the prepared folders that those point into, and their frozen models and features."""
    named: set[Path] = set()
    digests: list[str] = []
    for folder in folders:
        refuse_later(content := folder.start.read_bytes(), 1, folder.start)
        start = json.loads(content)
        named.update(_paths(start["data"]))
        if frozen := start["config"]["model"].get("frozen"):
            digests += frozen_needed(frozen) if frozen_path(frozen).exists() else []
    found = {path.resolve() for path in named if path.is_file()}
    for selection in list(found):
        with np.load(selection) as stored:
            found.add((selection.parent / str(stored["dataset"])).resolve())
    found |= {
        path.resolve() for digest in digests for path in (frozen_path(digest), Workspace.current().features / digest)
    }
    return {path for path in found if path.exists()}


def _paths(tree: Any) -> Iterator[Path]:
    if isinstance(tree, dict) and isinstance(tree.get("path"), str):
        yield Workspace.current().cached(tree["path"])
    elif isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _paths(branch)


def _own_bytes(path: Path) -> int:
    """A file with another link frees nothing."""
    files = [file.stat() for file in (path, *path.rglob("*")) if file.is_file()]
    return sum(file.st_size for file in files if file.st_nlink == 1)
