"""A check's matrix, as one MLflow run."""

from collections.abc import Mapping

import jinja2

from jepaflow.configs.support.files import strict_json
from jepaflow.tasks.experiments.check.cells import Matrix
from jepaflow.tasks.tracking.client import key_part, log_new_run, mlflow_client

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
