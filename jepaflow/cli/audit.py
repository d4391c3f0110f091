"""`jepaflow audit`: what went into a run's weights, and whether anything stored has changed since."""

import os
from collections import Counter
from typing import TYPE_CHECKING

from jepaflow.cli.result import DONE, FAILED_CHECKS, Result
from jepaflow.configs.support.workspace import Workspace, turn_telemetry_off

if TYPE_CHECKING:
    from jepaflow.tasks.audit.objects import Check


def _registered_head(workspace: Workspace, run_id: str) -> tuple[str | None, str]:
    """The head that the run's registered version carries, or why there is none to compare with."""
    if not os.environ.get("MLFLOW_TRACKING_URI") and not workspace.mlflow_database.exists():
        return None, "the workspace has no registry"
    turn_telemetry_off()
    from jepaflow.tasks.registry.versions import registered_head

    try:
        return registered_head(run_id), "the run has no registered version"
    except Exception as error:  # each of MLflow's back ends has its own errors, and none says anything of the run
        return None, f"the registry cannot be reached ({type(error).__name__})"


def _text(run_id: str, checks: "list[Check]", altered: bool) -> str:
    intact = Counter(check.subject for check in checks if check.result == "intact")
    lines = [f"intact: {', '.join(f'{subject} ({count})' for subject, count in intact.items())}"] if intact else []
    lines += [str(check) for result in ("skipped", "noted", "altered") for check in checks if check.result == result]
    return "\n".join([*lines, f"{run_id}: {'ALTERED' if altered else 'nothing that was checked has been altered'}"])


def audit(run: str, /, *, skip_replay: bool = False) -> Result:
    """Check a run's journal and store, recompute its aggregates and replay its sites. Exits 3 if anything was altered.

    Args:
        run: A run's id, or `last`.
        skip_replay: Do not train the sites' rounds again, which takes as long as it did in the run.
    """
    workspace = Workspace.current()
    folder = workspace.find_run(run)

    from jepaflow.tasks.audit.audit import audit as audit_folder
    from jepaflow.tasks.audit.objects import Check

    head, why_none = _registered_head(workspace, folder.id)
    report = audit_folder(folder, head, replays=not skip_replay)
    checks = [*report.checks, *([] if head else [Check(subject="registry", result="skipped", detail=why_none)])]
    data = {
        "run_id": folder.id,
        "status": "altered" if report.altered else "intact",
        "journal_head": report.head,
        "altered_rounds": sorted({check.round for check in report.altered if check.round is not None}),
        "checks": [check.model_dump() for check in checks],
    }
    return Result(data, _text(folder.id, checks, bool(report.altered)), FAILED_CHECKS if report.altered else DONE)
