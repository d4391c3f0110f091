"""Figures and fixes in the words that the terminal and the report share."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

PROBE_KINDS = {"few_label": "few labels", "linear": "linear", "knn": "kNN", "ridge": "ridge"}
PROBE_COLUMNS = ("label", "probe", "trained", "95% interval", "untrained", "raw input", "scored on")


def figure(value: float | None, metric: str = "") -> str:
    if value is None:
        return "n/a"
    return (
        f"{100 * value:.1f}%" if metric.startswith("accuracy") else f"{value:.3g}" if value < 1000 else f"{value:,.0f}"
    )


def probe_row(probe: Mapping[str, Any]) -> list[str]:
    metric = probe["metric"]
    return [
        probe["target"],
        PROBE_KINDS[probe["kind"]] + ("" if probe["higher_is_better"] else f" ({metric.upper()})"),
        figure(probe["trained"], metric),
        " to ".join(figure(bound, metric) for bound in probe["interval"]),
        figure(probe["untrained"], metric),
        figure(probe["raw"], metric),
        f"{probe['n']:,} {probe['protocol']}",
    ]


def fix_command(run_id: str, changes: Mapping[str, Any]) -> str | None:
    settings = [part for key, value in changes.items() for part in ("--set", f"{key}={json.dumps(value)}")]
    return shlex.join(["jepaflow", "run", run_id, *settings]) if changes else None


def finding_title(finding: Mapping[str, Any]) -> str:
    kind = f" ({finding['kind']})" if finding.get("kind") else ""
    where = "" if finding["site"] is None else f" at {finding['site']}"
    since = "" if finding["step"] is None else f" since step {finding['step']}"
    return f"{finding['cause']}{kind}{where}{since}"
