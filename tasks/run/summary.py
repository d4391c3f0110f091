"""How a run ended: what `run --json` prints, and `summary.json` holds."""

import json
from typing import Any, Literal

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

    def __getitem__(self, key: str) -> Any:
        return self.model_dump()[key]

    @property
    def passed(self) -> bool:
        return self.status in ("promoted", "registered")

    @property
    def finished(self) -> bool:
        """Whether there is nothing left to resume."""
        return self.status not in ("failed", "aborted")


def plain(value: Any) -> Any:
    """As JSON would give it back, with None for what is not finite."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return json.loads(strict_json(value.model_dump() if isinstance(value, Value) else value))
