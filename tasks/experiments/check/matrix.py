"""A check's matrix: what each cell is asked, what it found, and the MLflow run that holds it."""

from collections.abc import Mapping
from typing import Literal

import jinja2

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.support.files import strict_json
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.tracking.client import key_part, log_new_run, mlflow_client

Cause = Literal[
    "import", "exception", "interface", "not_finite", "no_update", "not_repeatable", "paths_differ", "crash", "hang"
]
EXPERIMENT = "check"
PAGE = """<!doctype html><meta charset="utf-8"><title>jepaflow check</title>
<style>
body {font: 14px system-ui, sans-serif; margin: 1.5em; color: #222; background: #fff}
table {border-collapse: collapse; margin-bottom: 1em}
td, th {border: 1px solid #ccc; padding: .3em .8em; text-align: left}
.pass {background: #d9f0d9} .FAIL {background: #f8d7d7} .unsupported, .skipped {background: #eee}
</style>
<h3>{{ matrix.headline }}</h3>
{% for columns, rows in tables if rows %}
<table><tr>{% for column in columns %}<th>{{ column }}</th>{% endfor %}</tr>
{% for row in rows %}<tr><th>{{ row[0] }}</th>
{% for word in row[1:] %}<td class="{{ word.split(":")[0] }}">{{ word }}</td>{% endfor %}</tr>
{% endfor %}</table>
{% endfor %}
{% for line in matrix.reasons() + matrix.notes() %}<p>{{ line }}</p>{% endfor %}
"""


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


def log_check(matrix: Matrix, options: Mapping[str, object]) -> str:
    """Returns the MLflow run's id."""
    values = {f"cells/{result}": count for result, count in matrix.counts.items()}
    for cell in matrix.cells:
        if cell.result != "unsupported":
            values[f"passed/{key_part(cell.workload)[:100]}/{key_part(cell.optimizer)}"] = int(cell.result == "pass")
    client, run_id = mlflow_client(), log_new_run(EXPERIMENT, values, options)
    page = jinja2.Template(PAGE, autoescape=True).render(matrix=matrix, tables=[matrix.table(), matrix.comparisons()])
    client.log_text(run_id, page, "matrix.html")
    client.log_text(run_id, strict_json(matrix.model_dump(exclude={"mlflow_run_id"})), "matrix.json")
    client.set_terminated(run_id, "FINISHED" if matrix.passed else "FAILED")
    return run_id
