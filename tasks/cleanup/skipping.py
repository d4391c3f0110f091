"""Runs that end as `skipped`: nothing has changed, or the last one is still going."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError, IntegrityError
from jepaflow.configs.support.files import locked, write_atomically
from jepaflow.configs.support.own_code import own_code_files
from jepaflow.configs.support.workspace import RunFolder, Workspace
from jepaflow.tasks.data.cache.hashing import digest_of, name_of
from jepaflow.tasks.run.summary import Summary

INPUTS = "inputs.json"
# These say when a run starts and who is notified, not what it makes.
IMMATERIAL = {"schedule", "notify", "gpu"}
# Absent, damaged, or a later release's.
UNREADABLE = (FileNotFoundError, IntegrityError, InputError)


class NothingToDo(Exception):
    def __init__(self, reason: str, report: str | None = None) -> None:
        super().__init__(reason)
        self.report = report


class Inputs(Value):
    """Digests of what a run was given. `files` are the user's code, and a file of weights to start from.

    `samples` is the data without its labels. Release 0.1.0 did not store it.
    """

    format: int = 1
    config: str
    data: str
    files: str
    samples: str = ""

    @classmethod
    def of(cls, config: Config, data_fingerprint: str, samples: str = "") -> "Inputs":
        # Without defaults, so that a later release's new keys are no change.
        keys = config.model_dump(mode="json", exclude=IMMATERIAL, exclude_defaults=True)
        weights = Path(config.model.init)
        start = digest_of(weights) if weights.is_absolute() and weights.is_file() else None
        files = name_of(fingerprint_code(config), start)
        return cls(config=name_of(keys), data=data_fingerprint, files=files, samples=samples)

    def save(self, folder: RunFolder) -> None:
        write_atomically(folder.path / INPUTS, self.model_dump_json(indent=1))

    def require_change(self, workspace: Workspace) -> Literal["labels", "more"]:
        """Compares with the last run of this config that reached a verdict: one that broke is worth another try."""
        for folder in workspace.runs():
            with contextlib.suppress(*UNREADABLE):
                earlier = Inputs.read(folder.path / INPUTS)
                if earlier.config == self.config and (summary := Summary.read(folder.summary)).finished:
                    if earlier.files != self.files:
                        return "more"
                    if earlier.data != self.data:
                        return "labels" if self.samples and earlier.samples == self.samples else "more"
                    reason = f"Data, labels and config are as in run {folder.id[:8]}, which was {summary.status}."
                    raise NothingToDo(reason, summary.report)
        return "more"


@contextlib.contextmanager
def single_instance(config: Config, workspace: Workspace) -> Iterator[None]:
    """Holds off other unattended runs of this name and data, whichever scheduler starts them."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(workspace.lock(name_of(config.name, config.data.source)), wait=False))
        except BlockingIOError:
            raise NothingToDo(f"The last run of {config.name} is still going.") from None
        yield


def record_skip(config: Config, why: Exception, workspace: Workspace, began: float) -> Summary:
    """Its folder holds only the summary, so `last` still means the last run that trained. MLflow gets nothing."""
    folder = workspace.run_folder(uuid.uuid4().hex)
    unmeasured = dict.fromkeys(("passed", "gain", "loss", "cosine_similarity", "embedding_energy", "alignment_score"))
    summary = Summary(
        run_id=folder.id,
        run_dir=str(folder.path),
        name=config.name,
        status="skipped",
        reason=str(why),
        report=why.report if isinstance(why, NothingToDo) else None,
        model_uri=None,
        weights_hash=None,
        journal_head=None,
        verification={"checks": [], **unmeasured},
        probes=[],
        spectral={},
        recoverability={},
        champion=None,
        faults=[],
        sites=[],
        rejections=[],
        seconds={"total": time.time() - began, "training": 0.0},
    )
    folder.path.mkdir(parents=True)
    write_atomically(folder.summary, summary.model_dump_json(indent=1))
    return summary


def skips(workspace: Workspace) -> list[RunFolder]:
    """Oldest first."""
    summaries = sorted(workspace.path.glob("runs/*/summary.json"), key=lambda path: path.stat().st_mtime_ns)
    return [folder for folder in (RunFolder(path.parent) for path in summaries) if not folder.start.exists()]


def last_skips(workspace: Workspace) -> list[RunFolder]:
    """One for each name: an hourly schedule would fill the list with skips."""
    return list({found.name: folder for folder in skips(workspace) if (found := readable_summary(folder))}.values())


def readable_summary(folder: RunFolder) -> Summary | None:
    with contextlib.suppress(*UNREADABLE):
        return Summary.read(folder.summary)
    return None


def fingerprint_code(config: Config) -> str:
    return name_of([digest_of(path) for path in own_code_files(config)])
