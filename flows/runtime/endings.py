"""How a run of the main flow is named, how it ends, and who hears of it."""

import contextlib
import logging
import sys
from typing import Any

from prefect import get_run_logger
from prefect.client.schemas.objects import FlowRun
from prefect.runtime import flow_run as running
from prefect.states import Completed, Failed, State
from prefect.utilities.urls import url_for

from jepaflow.configs.schema import Config
from jepaflow.configs.support.credentials import without_credentials
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.retries import retry_on_outage
from jepaflow.configs.support.text import printable
from jepaflow.flows.runtime.launch import requested_config
from jepaflow.flows.runtime.prefect_ui import mlflow_link, show_summary
from jepaflow.tasks.cleanup.webhook import Notice, notify
from jepaflow.tasks.report.wording import HEAD_COLUMNS, finding_title, head_rows
from jepaflow.tasks.run.summary import Summary


def run_name() -> str:
    config = _config(running.parameters)
    return config.name if config else "unreadable config"


def ending(summary: Summary) -> State:
    """A state named after the run's status, whose result is the summary."""
    kind = Completed if summary.passed or summary.status == "skipped" else Failed
    # The UI opens a run on its log, and the default level leaves out what is below a warning.
    get_run_logger().log(logging.INFO if kind is Completed else logging.ERROR, "%s", _text(summary))
    return kind(name=summary.status.capitalize(), message=summary.reason, data=summary)


def announce(flow: object, flow_run: FlowRun, state: State) -> None:
    """A hook, so that whoever started the run's process calls it if that was killed."""
    config, summary = _config(flow_run.parameters), _summary(state)
    link = None
    if summary and summary.status != "skipped":
        with contextlib.suppress(Exception):  # MLflow may be what broke
            link = retry_on_outage("MLflow", lambda: mlflow_link(summary.run_id), seconds=0)
    facts = {"status": "failed", "reason": without_credentials(state.message or "")}
    notice = Notice.model_validate(
        (summary.model_dump() if summary else facts)
        | {"name": config.name if config else flow_run.name, "mlflow_url": link, "prefect_url": url_for(flow_run)}
    )
    if flow_run.deployment_id:  # a command prints its own verdict
        print(printable(f"{notice.name}: {notice.status}. {notice.reason}"), file=sys.stderr)
    try:
        rows = head_rows(summary.heads, summary.baselines) if summary else []
        show_summary(_text(summary) if summary else f"Failed: {notice.reason}", HEAD_COLUMNS, rows, link, flow_run.id)
    finally:
        if config:
            notify(config.notify, notice)


def _config(parameters: dict[str, Any]) -> Config | None:
    try:
        return requested_config(parameters["config"], parameters.get("set"), parameters.get("resume"))
    except InputError:
        return None


def _summary(state: State) -> Summary | None:
    result = None if state.data is None else state.result(raise_on_failure=False)
    folder = getattr(result, "run_folder", None)
    if folder and folder.summary.exists():
        return Summary.read(folder.summary)
    return result if isinstance(result, Summary) else None


def _text(summary: Summary) -> str:
    alarms = [finding for finding in summary.faults if finding["severity"] != "info"]
    places = {"Model": summary.model_uri, "Started from": summary.started_from, "Report": summary.report}
    return "\n".join(
        [
            f"{summary.status.capitalize()}: {summary.reason}",
            *(f"{finding_title(finding)}: {finding['evidence']} {finding['fix']['text']}" for finding in alarms),
            *(f"{name}: {place}" for name, place in (places | {"Run": summary.run_id}).items() if place),
        ]
    )
