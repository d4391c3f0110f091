"""Reaching MLflow: the server that the environment names, or else the workspace's own database."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jepaflow.configs.errors import InputError
from jepaflow.configs.files import locked
from jepaflow.configs.workspace import Workspace, turn_telemetry_off

if TYPE_CHECKING:
    from mlflow import MlflowClient

LONGEST_KEY = 250
# Without this tag, MLflow's UI opens an experiment on its pages for language models.
TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or workspace_uri()


def workspace_uri() -> str:
    return f"sqlite:///{Workspace.current().mlflow_database}"


def mlflow_client() -> "MlflowClient":
    return _client(tracking_uri())


@functools.cache
def _client(uri: str) -> "MlflowClient":
    turn_telemetry_off()
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    # MLflow's own default backs off for minutes; the mirror would rather try again a round later.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # Processes that race to create a SQLite store crash.
    with locked(Workspace.current().lock("mlflow")) if uri.startswith("sqlite") else contextlib.nullcontext():
        try:
            client = MlflowClient(uri, registry_uri=os.environ.get("MLFLOW_REGISTRY_URI") or uri)
            client.search_registered_models(max_results=1)
        except MlflowException as error:
            if uri == workspace_uri():
                raise
            # The error's own text would repeat the URI, and any password in it.
            raise InputError(
                f"MLFLOW_TRACKING_URI: MLflow does not answer there ({error.error_code}). Check it, or unset it."
            ) from None
    return client


def experiment_id(name: str) -> str:
    client, workspace = mlflow_client(), Workspace.current()
    # Without a server, MLflow would put artifacts in the user's ./mlruns, as its built-in experiment always does.
    served = tracking_uri().startswith(("http", "databricks"))
    if name == "Default" and not served:
        raise InputError("tracking.experiment: 'Default' is MLflow's own. Choose another name.")
    with locked(workspace.lock("mlflow")):
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            return client.create_experiment(
                name, None if served else workspace.mlflow_artifacts.as_uri(), TRAINING_VIEW
            )
    if experiment.lifecycle_stage != "active":
        raise InputError(f"tracking.experiment: {name!r} was deleted in MLflow. Restore it, or choose another name.")
    return experiment.experiment_id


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
