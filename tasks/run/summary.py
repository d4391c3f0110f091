"""How a run ended: what `run --json` prints, and `summary.json` holds."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from jepaflow.configs.section import Value
from jepaflow.configs.support.files import strict_json

Status = Literal["promoted", "registered", "rejected", "aborted", "failed", "skipped"]
Fields = dict[str, Any]
# A head's `metric` in words, where they differ.
METRIC_NAMES = {"balanced_accuracy": "balanced accuracy", "auroc": "AUROC"}


class Summary(Value):
    """Plain data throughout, so that reading one needs neither torch nor MLflow. docs/reference.md lists the keys."""

    format: int = 1
    run_id: str
    run_dir: str
    name: str
    status: Status
    reason: str
    report: str | None
    model_uri: str | None
    weights_hash: str | None
    journal_head: str | None
    started_from: str | None = None
    verification: Fields
    probes: list[Fields]
    heads: list[Fields] = []
    baselines: list[Fields] = []
    distillation: list[Fields] = []
    finetuning: Fields | None = None
    spectral: Fields
    recoverability: Fields
    champion: Fields | None
    faults: list[Fields]
    sites: list[Fields]
    rejections: list[Fields]
    seconds: dict[str, float]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Its paths follow a workspace that was moved or copied."""
        stored = super().read(path)
        then, now = (f"{folder.parent}/" for folder in (Path(stored.run_dir), path.absolute().parent))

        def moved(place: str | None) -> str | None:
            return now + place.removeprefix(then) if place and place.startswith(then) else place

        sites = [site | ({"model": moved(site["model"])} if "model" in site else {}) for site in stored.sites]
        return stored.model_copy(
            update={"run_dir": moved(stored.run_dir), "report": moved(stored.report), "sites": sites}
        )

    def __getitem__(self, key: str) -> Any:
        return self.model_dump()[key]

    @property
    def passed(self) -> bool:
        return self.status in ("promoted", "registered")

    @property
    def finished(self) -> bool:
        """Whether there is nothing left to resume."""
        return self.status not in ("failed", "aborted")


def figure(value: float | None, metric: str = "") -> str:
    if value is None:
        return "n/a"
    if metric.startswith(("accuracy", "balanced")):
        return f"{100 * value:.1f}%"
    return f"{value:.3f}" if metric.lower().startswith("auroc") else f"{value:.3g}" if value < 1000 else f"{value:,.0f}"


def metric_name(metric: str) -> str:
    return METRIC_NAMES.get(metric, metric.replace("mae", "MAE"))


def score_in_words(head: Mapping[str, Any], *, interval: bool = True) -> str:
    """Of an entry of `heads`: "92.3% balanced accuracy (95% interval 90.0% to 94.5%)"."""
    value, low, high = (figure(each, head["metric"]) for each in (head["value"], *head["interval"]))
    return f"{value} {metric_name(head['metric'])}" + f" (95% interval {low} to {high})" * interval


def run_title(name: str, run_id: str) -> str:
    """What a run is called in the terminal, the report, MLflow and Prefect."""
    return f"{name} {run_id[:8]}"


def plain(value: Any) -> Any:
    """As JSON would give it back, with None for what is not finite."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return json.loads(strict_json(value.model_dump() if isinstance(value, Value) else value))
