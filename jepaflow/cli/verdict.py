"""A run's verdict, for the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from jepaflow.tasks.data.wording import printable
from jepaflow.tasks.tracking.summary import Summary
from jepaflow.tasks.tracking.wording import PROBE_COLUMNS, finding_title, fix_command, probe_row

SEVERITY_STYLES = {"critical": "bold red", "warning": "bold yellow"}
MOST_FINDINGS = 5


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
    for finding in alarms[:MOST_FINDINGS]:
        detail = printable(f" {finding_title(finding)}: {finding['evidence']} {finding['fix']['text']}")
        parts.append(Text.assemble((finding["severity"], SEVERITY_STYLES[finding["severity"]]), detail))
        if command := fix_command(summary.run_id, finding["fix"]["set"]):
            parts.append(Text(f"  {printable(command)}", "cyan"))
    if len(alarms) > MOST_FINDINGS:
        parts.append(Text(f"The report has {len(alarms) - MOST_FINDINGS} more findings."))
    if summary.probes:
        parts.append(table(PROBE_COLUMNS, map(probe_row, summary.probes)))
    elif summary.passed:
        parts.append(Text(summary.verification["checks"][-1]["reason"]))
    places = {"Model": summary.model_uri, "Report": summary.report, "Run": summary.run_id}
    parts += [Text(f"{name:7}{printable(place)}") for name, place in places.items() if place]
    return Group(*parts)
