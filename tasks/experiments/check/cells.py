"""The cells of a check's matrix: what each is asked, and what it found."""

from typing import Literal

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.tasks.data.prepared import PreparedData

Cause = Literal[
    "import", "exception", "interface", "not_finite", "no_update", "not_repeatable", "paths_differ", "crash", "hang"
]


class Pair(Value):
    """One optimizer on one workload. Without `data` it runs on noise."""

    workload: str
    optimizer: str
    config: Config
    steps: int
    batch_size: int | None = None
    identical: bool = False
    data: PreparedData | None = None


class Comparison(Value):
    """A way to execute against the plain one. Each gap is a norm of the difference over the plain path's norm."""

    path: str
    result: Literal["pass", "fail", "skipped"]
    gaps: dict[str, float] = {}
    reason: str = ""


class Cell(Value):
    workload: str
    optimizer: str
    result: Literal["pass", "fail", "unsupported"]
    cause: Cause | None = None
    reason: str = ""
    notes: tuple[str, ...] = ()
    metrics: dict[str, float] = {}
    comparisons: tuple[Comparison, ...] = ()

    @classmethod
    def failed(cls, pair: Pair, cause: Cause, reason: str) -> "Cell":
        return cls(workload=pair.workload, optimizer=pair.optimizer, result="fail", cause=cause, reason=reason)

    @classmethod
    def unsupported(cls, pair: Pair, reason: str) -> "Cell":
        return cls(workload=pair.workload, optimizer=pair.optimizer, result="unsupported", reason=reason)

    @property
    def word(self) -> str:
        return f"FAIL: {self.cause.replace('_', ' ')}" if self.cause else self.result


class Matrix(Value):
    format: int = 1
    cells: tuple[Cell, ...]
    mlflow_run_id: str | None = None

    @property
    def counts(self) -> dict[str, int]:
        return {kind: sum(cell.result == kind for cell in self.cells) for kind in ("pass", "fail", "unsupported")}

    @property
    def passed(self) -> bool:
        """Nothing failed, and something ran."""
        return not self.counts["fail"] and bool(self.counts["pass"])

    @property
    def headline(self) -> str:
        return "{pass} passed, {fail} failed, {unsupported} unsupported.".format_map(self.counts)

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The columns' names, and a row for each workload."""
        rows: dict[str, list[str]] = {}
        for cell in self.cells:
            rows.setdefault(cell.workload, [cell.workload]).append(cell.word)
        return ["workload", *dict.fromkeys(cell.optimizer for cell in self.cells)], list(rows.values())

    def comparisons(self) -> tuple[list[str], list[list[str]]]:
        """The same for `--identical`: a row for each pair and path."""
        names = ["loss", "gradients", "update", "outputs"]
        rows = [
            [
                f"{cell.optimizer} on {cell.workload}",
                each.path,
                *(f"{each.gaps[name]:.1e}" if name in each.gaps else "" for name in names),
                {"pass": "pass", "fail": "FAIL", "skipped": f"skipped: {each.reason}"}[each.result],
            ]
            for cell in self.cells
            for each in cell.comparisons
        ]
        return ["pair", "path", *names, "result"], rows

    def reasons(self) -> list[str]:
        """Why cells did not pass. One that several workloads share is given once."""
        shared: dict[tuple[str, str], list[str]] = {}
        for cell in self.cells:
            if cell.reason:
                shared.setdefault((cell.optimizer, cell.reason), []).append(cell.workload)
        return [f"{optimizer} on {', '.join(where)}: {reason}" for (optimizer, reason), where in shared.items()]

    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for cell in self.cells for note in cell.notes))
