"""`jepaflow gc`."""

from collections import Counter

from jepaflow.cli.result import Result
from jepaflow.configs.support.errors import InputError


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
