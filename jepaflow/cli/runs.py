"""`jepaflow runs` and `jepaflow gc`: listing runs, and removing old ones."""

from collections import Counter
from datetime import datetime
from typing import TYPE_CHECKING, Any

from jepaflow.cli.result import Result
from jepaflow.configs.support.errors import InputError

if TYPE_CHECKING:
    from jepaflow.configs.support.workspace import RunFolder


def runs(*, limit: int = 20) -> Result:
    """List recent runs: status, headline figure and top finding.

    Parameters
    ----------
    limit
        The most runs to show.
    """
    from jepaflow.cli.run import table
    from jepaflow.configs.support.workspace import Workspace
    from jepaflow.tasks.cleanup.skipping import last_skips
    from jepaflow.tasks.run.summary import figure

    workspace = Workspace.current()
    folders = sorted([*workspace.runs(), *last_skips(workspace)], key=_started, reverse=True)
    listed = [_describe(folder) for folder in folders[: max(0, limit)]]
    rows = [
        [
            run["run_id"][:8],
            run["started"][:16].replace("T", " "),
            run["status"],
            (run["model_uri"] or run["name"]).removeprefix("models:/"),
            " vs ".join(figure(gain[side], gain["metric"]) for side in ("ours", "theirs")) if gain else "",
            run["top_finding"] or "",
        ]
        for run in listed
        for gain in [run["headline"]]
    ]
    columns = ("run", "started", "status", "model", "vs untrained", "top finding")
    return Result({"runs": listed}, table(columns, rows) if rows else f"No runs in {workspace.path} yet.")


def _started(folder: "RunFolder") -> float:
    return (folder.start if folder.start.exists() else folder.summary).stat().st_mtime


def _describe(folder: "RunFolder") -> dict[str, Any]:
    from jepaflow.configs.yaml_reader import read_yaml
    from jepaflow.tasks.cleanup.skipping import readable_summary

    summary = readable_summary(folder)
    unfinished = "unreadable" if folder.summary.exists() else "running" if folder.is_live() else "interrupted"
    alarms = [finding["cause"] for finding in summary.faults if finding["severity"] != "info"] if summary else []
    return {
        "run_id": folder.id,
        "name": summary.name if summary else read_yaml(folder.config)["name"],
        "started": datetime.fromtimestamp(_started(folder)).astimezone().isoformat(timespec="seconds"),
        "status": summary.status if summary else unfinished,
        "model_uri": summary.model_uri if summary else None,
        "headline": summary.verification["gain"] if summary else None,
        "top_finding": alarms[0] if alarms else None,
    }


def gc(*runs: str, older_than: float = 30, dry_run: bool = False) -> Result:
    """Remove old runs, but none that is running, can be resumed, or has a registered model.

    Parameters
    ----------
    runs
        Remove just these, whatever their age, even if they could be resumed.
    older_than
        Days since a run ended; by default 30.
    dry_run
        Say what would go, and remove nothing.
    """
    if not older_than >= 0:
        raise InputError(f"--older-than: {older_than:g} is not a number of days. Give 0 or more.")
    from jepaflow.configs.support.text import counted, listed
    from jepaflow.configs.support.workspace import Workspace
    from jepaflow.tasks.cleanup.removal import remove_runs

    removal = remove_runs(Workspace.current(), runs, older_than, dry_run)
    names = f": {listed([run[:8] for run in removal.removed], 10)}" if removal.removed else ""
    amount = f"{counted(len(removal.removed), 'run')}, {removal.freed_bytes / 1e6:,.1f} MB"
    lines = [f"{'Would remove' if dry_run else 'Removed'} {amount}{names}."]
    for reason, count in Counter(removal.kept.values()).most_common():
        lines.append(f"Kept {counted(count, 'run')}: {'it' if count == 1 else 'each'} {reason}.")
    return Result({"dry_run": dry_run, **removal.model_dump()}, "\n".join(lines))
