"""What a flow shows of itself in Prefect's UI."""

import re
from collections.abc import Iterable, Sequence
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.actions import ArtifactCreate
from prefect.runtime import flow_run

from jepaflow.configs.support.text import printable
from jepaflow.flows.runtime.servers.mlflow_server import mlflow_address
from jepaflow.tasks.tracking.client import mlflow_client


def mlflow_link(run_id: str) -> str:
    experiment = mlflow_client().get_run(run_id).info.experiment_id
    return f"{mlflow_address()}/#/experiments/{experiment}/runs/{run_id}"


def show_summary(
    text: str,
    columns: Sequence[str] = (),
    rows: Iterable[Sequence[object]] = (),
    link: str | None = None,
    flow_run_id: UUID | None = None,
) -> None:
    """A flow run's artifact, by default the running one's: lines of plain text, a table, and the way to MLflow."""
    content, owner = markdown(text, columns, rows, link), flow_run_id or UUID(flow_run.id)
    with get_client(sync_client=True) as client:
        client.create_artifact(ArtifactCreate(key="summary", type="markdown", data=content, flow_run_id=owner))


def markdown(text: str, columns: Sequence[str], rows: Iterable[Sequence[object]], link: str | None) -> str:
    parts = [_literal(line) for line in text.splitlines()]
    if body := [_row(row) for row in rows]:
        parts.append("\n".join([_row(columns), "|---" * len(columns) + "|", *body]))
    if link:
        parts.append(f"[Open in MLflow]({link})")
    return "\n\n".join(parts)


def _row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(_literal(str(cell)) for cell in cells)} |"


def _literal(text: str) -> str:
    """With a backslash before whatever Markdown could read as a link, a tag, a cell's end or a style."""
    return re.sub(r"[\\`*_\[\]<>|&~#@]|:(?=/)|^[-+=]", r"\\\g<0>", printable(" ".join(text.split())))
