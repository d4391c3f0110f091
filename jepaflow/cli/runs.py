"""`jepaflow runs`."""

from datetime import datetime
from typing import TYPE_CHECKING, Any

from jepaflow.cli.result import Result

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
    from jepaflow.tasks.report.wording import figure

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
