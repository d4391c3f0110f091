"""What a flow shows of itself in Prefect's UI."""

from collections.abc import Iterable, Sequence
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.actions import ArtifactCreate
from prefect.runtime import flow_run
from prefect.utilities.urls import url_for

from jepaflow.configs.support.text import markdown_text
from jepaflow.flows.runtime.servers.mlflow_server import mlflow_address
from jepaflow.tasks.tracking.client import FLOW_RUN_URL, TRAINING_QUERY, mlflow_client


def mlflow_link(run_id: str) -> str:
    experiment = mlflow_client().get_run(run_id).info.experiment_id
    return f"{mlflow_address()}/#/experiments/{experiment}/runs/{run_id}?{TRAINING_QUERY}"


def name_flow_run(name: str) -> dict[str, str]:
    """Renames the running flow's run, and returns the MLflow tags that lead to it."""
    with get_client(sync_client=True) as client:
        client.set_flow_run_name(UUID(flow_run.id), name)
    return {"prefect.flow_run_id": flow_run.id, FLOW_RUN_URL: url_for("flow-run", flow_run.id) or ""}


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
    parts = [markdown_text(line) for line in text.splitlines()]
    if body := [_row(row) for row in rows]:
        parts.append("\n".join([_row(columns), "|---" * len(columns) + "|", *body]))
    if link:
        parts.append(f"[Open in MLflow]({link})")
    return "\n\n".join(parts)


def _row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(markdown_text(str(cell)) for cell in cells)} |"
