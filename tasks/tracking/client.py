"""Reaching MLflow: the server that the environment names, or else the workspace's own database."""

import contextlib
import functools
import json
import logging
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from jepaflow.configs.support.credentials import without_credentials
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import locked
from jepaflow.configs.support.retries import patience, retry_on_outage
from jepaflow.configs.support.workspace import Workspace, turn_telemetry_off
from jepaflow.tasks.tracking.database import check_header, follow_move, naming_damage

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric

LONGEST_KEY = 250
SERVER = "MLflow or its artifact store"
DATABASES = ("postgresql", "mysql", "mssql")
# Without this tag, MLflow's UI opens an experiment on its pages for language models.
TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}
TRAINING_QUERY = "workflowType=machine_learning"
# The list of runs has no tag among its default columns, so each experiment gets a saved view, with these widths.
VIEW = "verdicts"
VIEW_COLUMNS = {
    "tags.`status`": 100,
    "tags.`score`": 200,
    "tags.`reason`": 460,
    "attributes.`Dataset`": 220,
    "attributes.`Models`": 180,
}
FLOW_RUN_URL = "prefect.flow_run_url"


def tracking_uri() -> str:
    """It may hold a password."""
    return _with_driver(os.environ.get("MLFLOW_TRACKING_URI") or workspace_uri())


def workspace_uri() -> str:
    return f"sqlite:///{Workspace.current().mlflow_database}"


def check_registry() -> None:
    """Before a training, which would otherwise fail only at its end."""
    name = "MLFLOW_REGISTRY_URI" if os.environ.get("MLFLOW_REGISTRY_URI") else "MLFLOW_TRACKING_URI"
    if os.environ.get(name, "").startswith(("databricks", "uc:")):
        raise InputError(
            f"{name}: jepaflow cannot register models in Databricks or Unity Catalog. "
            "Set it to an MLflow server or database, or unset it."
        )


def mlflow_client() -> "MlflowClient":
    """Each of its methods waits out an outage."""
    return cast("MlflowClient", _Retrying(_client(tracking_uri())))


class _Retrying:
    def __init__(self, client: "MlflowClient") -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._client, name)
        if not callable(found):
            return found

        def call(*arguments: Any, **options: Any) -> Any:
            with naming_damage(Workspace.current()):
                return retry_on_outage(SERVER, lambda: found(*arguments, **options))

        return call


def _with_driver(uri: str) -> str:
    """SQLAlchemy's default driver for PostgreSQL depends on its release; MLflow is written for psycopg2."""
    return re.sub(r"^postgres(ql)?://", "postgresql+psycopg2://", uri)


@functools.cache
def _client(uri: str) -> "MlflowClient":
    turn_telemetry_off()
    patience()  # a bad value in it is an error now, not in an outage
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    # The waiting is ours: MLflow's own default backs off for minutes, and libpq's waits as long as TCP does.
    os.environ.setdefault("PGCONNECT_TIMEOUT", "10")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)  # a traceback for each error that it raises
    if uri.startswith(DATABASES):
        _try_database(uri)
    # Processes that race to create the tables crash.
    direct, workspace = uri.startswith(("sqlite", *DATABASES)), Workspace.current()
    with locked(workspace.lock("mlflow")) if direct else contextlib.nullcontext(), naming_damage(workspace):
        if uri == workspace_uri() and workspace.mlflow_database.exists():
            check_header(workspace)
        try:
            client = MlflowClient(uri, registry_uri=_with_driver(os.environ.get("MLFLOW_REGISTRY_URI") or uri))
            client.search_registered_models(max_results=1)
        except MlflowException as error:
            if uri == workspace_uri():
                raise
            # The error's own text would repeat the URI, and any password in it.
            raise InputError(
                f"MLFLOW_TRACKING_URI: MLflow does not answer there ({error.error_code}). Check it, or unset it."
            ) from None
        if uri == workspace_uri():
            follow_move(workspace)
    return client


def _try_database(uri: str) -> None:
    """MLflow would try a wrong password or address for 100 s, in silence."""
    from sqlalchemy import NullPool, create_engine, exc

    try:
        create_engine(uri, poolclass=NullPool).connect().close()
    except ImportError as error:
        advice = 'pip install ".[postgres]"' if error.name == "psycopg2" else f"install {error.name}"
        raise InputError(f"MLFLOW_TRACKING_URI: its database needs a driver: {advice}.") from None
    except exc.DBAPIError as error:
        said = without_credentials(str(error.orig).strip().splitlines()[0])
        raise InputError(f"MLFLOW_TRACKING_URI: {said}. Check it, or unset it.") from None
    except (exc.ArgumentError, ValueError):
        raise InputError("MLFLOW_TRACKING_URI: is not a database's URL. Write postgresql://USER@HOST/NAME.") from None


def experiment_id(name: str, artifacts: str | None = None) -> str:
    """`artifacts` is where it must keep them, if the user said."""
    client, workspace = mlflow_client(), Workspace.current()
    # Without a server, MLflow would put artifacts in the user's ./mlruns, as its built-in experiment always does.
    served = tracking_uri().startswith(("http", "databricks"))
    if name == "Default" and not served:
        raise InputError("tracking.experiment: 'Default' is MLflow's own. Choose another name.")
    with locked(workspace.lock("mlflow")):
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            location = artifacts or (None if served else workspace.mlflow_artifacts.as_uri())
            with ignoring("RESOURCE_ALREADY_EXISTS"):  # by another workspace, or by a try whose answer was lost
                return client.create_experiment(name, location, TRAINING_VIEW)
            experiment = client.get_experiment_by_name(name)
    assert experiment
    if experiment.lifecycle_stage != "active":
        raise InputError(f"tracking.experiment: {name!r} was deleted in MLflow. Restore it, or choose another name.")
    if artifacts and experiment.artifact_location.rstrip("/") != artifacts.rstrip("/"):
        raise InputError(
            f"tracking.artifacts: the experiment {name!r} keeps its own at {experiment.artifact_location}, and MLflow "
            "cannot move them. Set tracking.experiment to a new name."
        )
    return experiment.experiment_id


def save_view(experiment: str) -> None:
    """Unless it is there: the user may have changed it."""
    client, key, columns = mlflow_client(), f"mlflow.sharedViewState.{VIEW}", list(VIEW_COLUMNS)
    if key not in client.get_experiment(experiment).tags:
        state = json.dumps({"selectedColumns": columns, "columnOrder": columns, "columnWidths": VIEW_COLUMNS})
        view = {"name": VIEW.capitalize(), "createdAt": int(time.time() * 1000), "state": state}
        client.set_experiment_tag(experiment, key, json.dumps(view))


def metric_points(values: Mapping[str, float], milliseconds: int, step: int = 0) -> list["Metric"]:
    """For `log_batch`. Values that are not finite are left out."""
    from mlflow.entities import Metric

    return [Metric(key, float(value), milliseconds, step) for key, value in values.items() if math.isfinite(value)]


def log_new_run(experiment: str, metrics: Mapping[str, float], params: Mapping[str, object]) -> str:
    """Returns the id of a run that has these metrics and params, and is still open."""
    client = mlflow_client()
    from mlflow.entities import Param

    run_id = client.create_run(experiment_id(experiment)).info.run_id
    points = metric_points(metrics, int(time.time() * 1000))
    client.log_batch(run_id, metrics=points, params=[Param(key, str(value)) for key, value in params.items()])
    return run_id


def key_part(text: str) -> str:
    """A user's name as one part of a metric's, param's or tag's key, which may hold few kinds of character."""
    return re.sub(r"[^\w \-]", lambda match: f"_{ord(match[0]):x}", text)[: LONGEST_KEY // 2] or "_"


@contextlib.contextmanager
def ignoring(*error_codes: str) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code not in error_codes:
            raise
