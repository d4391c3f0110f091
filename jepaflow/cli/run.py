"""`jepaflow run`, with its verdict for the terminal, and `jepaflow config`."""

from collections.abc import Callable, Iterable, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from jepaflow.cli.result import DONE, FAILED, FAILED_CHECKS, Repeated, Result
from jepaflow.configs.support.errors import InputError, causes
from jepaflow.configs.support.text import printable
from jepaflow.tasks.report.wording import (
    DISTILLATION_COLUMNS,
    HEAD_COLUMNS,
    SITE_COLUMNS,
    distillation_rows,
    finding_title,
    fix_command,
    head_rows,
    probe_columns,
    probe_row,
    recall_lines,
    site_rows,
)
from jepaflow.tasks.run.summary import Summary, run_title

EXIT_CODES = {"rejected": FAILED_CHECKS, "aborted": FAILED_CHECKS, "failed": FAILED}


def run(
    config: str | None = None,
    /,
    *,
    data: Repeated = (),
    set: Repeated = (),
    dry_run: bool = False,
    if_changed: bool = False,
    resume: str | None = None,
) -> Result:
    """Train an encoder, verify it and register it.

    Parameters
    ----------
    config
        A preset (digits, adapt, images, signals, ecg-ppg, fashion-mnist, ijepa, spectral), a YAML file or a past run.
    data
        The data: a folder or a file. May be repeated.
    set
        KEY=VALUE, with a YAML value, such as train.lr=1e-3. May be repeated.
    dry_run
        Show what would be trained, and how long it should take.
    if_changed
        For cron: skip the run if config, data and labels are as last time, and leave files still being written.
    resume
        Go on with a run that was interrupted: its id, or `last`.
    """
    from jepaflow import running
    from jepaflow.flows.runtime.executors.local import own_this_process

    if dry_run:
        if resume:
            raise InputError("--dry-run is for a new run. Leave out --resume.")
        resolved = running.resolve_config(config, data, set)
        from jepaflow.flows.runtime.preview import preview

        plan = preview(resolved)
        return Result(plan, "\n".join(plan["notes"]))
    own_this_process()
    return reported(lambda: running.run(config, data=data, set=set, resume=resume, if_changed=if_changed))


def reported(start: Callable[[], Summary]) -> Result:
    """A run that fails has a summary too, once it has a folder."""
    try:
        summary = start()
    except BaseException as error:
        # On SIGTERM, Prefect raises another error in place of the run's.
        folder = next((each.run_folder for each in causes(error) if hasattr(each, "run_folder")), None)
        if folder is None or not folder.summary.exists():
            raise
        summary = Summary.read(folder.summary)
    return Result(summary.model_dump(), verdict(summary), EXIT_CODES.get(summary.status, DONE))


def config(config: str | None = None, /, *, data: Repeated = (), set: Repeated = ()) -> Result:
    """Check a config, and print it with every default filled in.

    Parameters
    ----------
    config
        A preset, a YAML file, or an earlier run.
    data
        The data: a folder or a file. May be repeated.
    set
        KEY=VALUE, with a YAML value. May be repeated.
    """
    from jepaflow.configs.loading import config_yaml
    from jepaflow.running import resolve_config

    resolved = resolve_config(config, data, set)
    return Result(resolved.model_dump(mode="json"), config_yaml(resolved).rstrip())


SEVERITY_STYLES = {"critical": "bold red", "warning": "bold yellow"}
MAX_FINDINGS = 5
MAX_RECALLS = 12
MAX_SITES = 20


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        drawn.add_column(column, overflow="fold")
    for row in rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    return drawn


def verdict(summary: Summary) -> Group:
    style = "bold green" if summary.passed else "bold" if summary.status == "skipped" else "bold red"
    parts: list[RenderableType] = [Text.assemble("\n", (summary.status.upper(), style), " ", printable(summary.reason))]
    alarms = [finding for finding in summary.faults if finding["severity"] in SEVERITY_STYLES]
    for finding in alarms[:MAX_FINDINGS]:
        detail = printable(f" {finding_title(finding)}: {finding['evidence']} {finding['fix']['text']}")
        parts.append(Text.assemble((finding["severity"], SEVERITY_STYLES[finding["severity"]]), detail))
        if command := fix_command(summary.run_id, finding["fix"]["set"]):
            parts.append(Text(f"  {printable(command)}", "cyan"))
    if len(alarms) > MAX_FINDINGS:
        parts.append(Text(f"The report has {len(alarms) - MAX_FINDINGS} more findings."))
    if summary.heads:
        ours = "this model, as predict delivers it" if summary.passed else "this model"
        parts.append(table(HEAD_COLUMNS, head_rows(summary.heads, summary.baselines, ours)))
        parts += [Text(printable(line)) for line in recall_lines(summary.heads, MAX_RECALLS)]
    if summary.probes:
        parts.append(table(probe_columns(summary.baselines), map(probe_row, summary.probes)))
    elif summary.passed:
        parts.append(Text(summary.verification["checks"][-1]["reason"]))
    if remark := summary.verification.get("remark"):
        parts.append(Text(remark))
    if any(site.get("n") for site in summary.sites):
        parts.append(table(SITE_COLUMNS, site_rows(summary.sites, intervals=False)[:MAX_SITES]))
    if summary.distillation:
        parts.append(table(DISTILLATION_COLUMNS, distillation_rows(summary.distillation, summary.heads)))
    places = {"Model": summary.model_uri, "Report": summary.report, "Run": run_title(summary.name, summary.run_id)}
    parts += [Text(f"{name:7}{printable(place)}") for name, place in places.items() if place]
    return Group(*parts)
