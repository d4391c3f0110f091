"""`jepaflow diagnose`: what went wrong in a run, or in a loop that was watched."""

import os
from typing import Any

from jepaflow.cli.result import Result
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import printable
from jepaflow.configs.support.workspace import RunFolder, Workspace
from jepaflow.tasks.faults import diagnosis
from jepaflow.tasks.faults.finding import Finding, alarms
from jepaflow.tasks.faults.history import gradient_summary
from jepaflow.tasks.faults.trace import Trace
from jepaflow.tasks.report.wording import fix_command


def diagnose(source: str, /) -> Result:
    """Name the root cause of what went wrong, with its evidence and its fix.

    Parameters
    ----------
    source
        A run's id, `last`, or a trace file that `watch.save` wrote. A run may still be going on.
    """
    workspace = Workspace.current()
    data: dict[str, Any]
    if os.path.isfile(source):  # noqa: PTH113 (unlike Path's, this takes any text)
        trace = Trace.load(source)
        findings, run_id = diagnosis.diagnose(trace), None
        gradients = {name: summary._asdict() for name, summary in gradient_summary(trace).items()}
        data = {"trace": source, "steps": trace.steps, "gradients": gradients}
    elif workspace.matching_runs(source):
        folder = workspace.find_run(source)
        findings, run_id = _of_run(folder), folder.id
        data = {"run_id": run_id}
    else:
        raise InputError(
            f"{source}: neither a trace file nor a run in {workspace.path}. `jepaflow runs` lists the runs."
        )
    lines = [] if alarms(findings) or any(it.cause == diagnosis.CANNOT_TELL for it in findings) else ["No fault found."]
    for finding in findings:
        lines.append(str(finding))
        if run_id and (command := fix_command(run_id, finding.fix.set)):
            lines.append(f"  {command}")
    return Result(data | {"faults": [finding.model_dump() for finding in findings]}, "\n".join(map(printable, lines)))


def _of_run(folder: RunFolder) -> list[Finding]:
    from jepaflow.tasks.federation.findings import SiteTraces, run_findings
    from jepaflow.tasks.run.description import load_run
    from jepaflow.tasks.run.journal import read_journal

    run, history = load_run(folder), read_journal(folder)
    # One round past the journal, where a run that crashed may have its cause.
    traces = SiteTraces(folder, [site.name for site in run.data.sites]).through(len(history))
    return run_findings(run, history, diagnosis.diagnose_run(traces, run.config))
