"""Figures and fixes in the words that the terminal and the report share."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from jepaflow.configs.support.text import listed
from jepaflow.tasks.run.summary import figure, metric_name

HEAD_COLUMNS = ("label", "head on", "metric", "score", "95% interval", "scored on")
PROBE_KINDS = {"few_label": "few labels", "linear": "linear", "knn": "kNN", "ridge": "ridge"}
DISTILLATION_COLUMNS = ("model", "head's score", "parameters", "images a second")
SITE_MODELS = ("shared", "personal", "alone")
SITE_COLUMNS = ("site", *SITE_MODELS, "uses", "labels")
PROBE_COLUMNS = ("label", "probe", "trained", "95% interval", "untrained", "raw input", "scored on")


def site_rows(sites: Sequence[Mapping[str, Any]], *, intervals: bool) -> list[list[str]]:
    """For the sites that told which model they use."""

    def cell(site: Mapping[str, Any], model: str) -> str:
        bounds = [figure(each, site["metric"] or "") for each in site["intervals"].get(model, ())]
        return figure(site["scores"][model], site["metric"] or "") + f" ({' to '.join(bounds)})" * bool(
            bounds and intervals
        )

    return [
        [
            site["name"],
            *(cell(site, model) for model in SITE_MODELS),
            site["uses"],
            f"{site['n']:,}" if site["n"] else "n/a",
        ]
        for site in sites
        if site.get("uses")
    ]


def head_rows(
    heads: Sequence[Mapping[str, Any]], baselines: Sequence[Mapping[str, Any]], ours: str = "this model"
) -> list[list[str]]:
    """Each head, and under the first its baselines. Where a model has several feature sets, each is named."""
    rows = []
    for head in heads:
        metric, others = head["metric"], head["alternatives"]
        chosen = head["features"] + (", self-trained" if head["self_trained"] else "")
        drawn = "" if head.get("random") is None else f", {head['random']:,} drawn at random"
        entries = [{**head, "name": ours + f" ({chosen})" * bool(others)}]
        entries += [{"name": f"not chosen: {name}", "value": value, "interval": ()} for name, value in others.items()]
        for entry in [*entries, *(baselines if head is heads[0] else ())]:
            bounds = " to ".join(figure(bound, metric) for bound in entry["interval"])
            scored = [metric_name(metric), figure(entry["value"], metric), bounds]
            rows.append([head["target"], entry["name"], *scored, f"{head['n']:,} {head['protocol']}{drawn}"])
    return rows


def recall_lines(heads: Sequence[Mapping[str, Any]], limit: int) -> list[str]:
    """For each head that has classes, the lowest recalls first."""
    lines = []
    for head in (head for head in heads if head["by_class"]):
        lowest = sorted(head["by_class"].items(), key=lambda each: each[1])
        recalls = listed((f"{name}: {recall:.0%}" for name, recall in lowest), limit)
        lines.append(f"Recall by class of {head['target']}, lowest first: {recalls}")
    return lines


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


def probe_columns(baselines: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    """An adapted model's `untrained` figures are those of the frozen model."""
    frozen = any(baseline["name"].startswith("frozen") for baseline in baselines)
    return tuple("frozen" if frozen and column == "untrained" else column for column in PROBE_COLUMNS)


def distillation_rows(models: Sequence[Mapping[str, Any]], heads: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    metric = heads[0]["metric"] if heads else ""
    return [
        [each["name"], figure(each["value"], metric), f"{each['parameters']:,}", f"{each['samples_a_second']:,.0f}"]
        for each in models
    ]
