"""A minimal MLflow server on loopback, for the UI."""

import contextlib
import os
import pkgutil
import re
import sys
from contextlib import AbstractContextManager

from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.loopback import LOOPBACK
from jepaflow.configs.support.process import Child
from jepaflow.configs.support.workspace import Workspace
from jepaflow.flows.runtime.importing import uncollected
from jepaflow.flows.runtime.servers.access import OwnerOnly
from jepaflow.flows.runtime.servers.prefect_server import last_port, listen, wait_until_healthy
from jepaflow.tasks.tracking.client import TRAINING_QUERY, VIEW, ignoring, mlflow_client, save_view, tracking_uri

DEFAULT_PORT = 5000
PORT_FILE, LOG_FILE = "mlflow.port", "mlflow.log"
# The server's job runners take 2 GB and half a minute, and the UI does not need them.
SETTINGS = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
# Ends the server's process group when our end of its stdin closes, which happens even if we are killed outright.
KILL_ON_EOF = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@"'


def mlflow_address() -> str:
    """Where the UI is, or will be once `jepaflow up` runs."""
    if tracking_uri().startswith("http"):
        return re.sub(r"//[^/]*@", "//", tracking_uri()).partition("?")[0].rstrip("/")
    return f"http://{LOOPBACK}:{last_port(Workspace.current().path / PORT_FILE, DEFAULT_PORT)}"


def runs_link() -> str | None:
    """To the list of runs, with their verdicts, of the experiment that had the latest."""
    client, latest = mlflow_client(), Workspace.current().runs()[:1]
    with ignoring("RESOURCE_DOES_NOT_EXIST"):
        if latest:
            found = client.get_run(latest[0].id).info.experiment_id
            save_view(found)
            return f"{mlflow_address()}/#/experiments/{found}/runs?{TRAINING_QUERY}&viewStateShareKey={VIEW}"
    return None


class MlflowServer(Child):
    """Starts in the background; `.wait()` until it is healthy."""

    def __init__(self, workspace: Workspace, port: int) -> None:
        self._port, self._log = port, workspace.path / LOG_FILE
        write_atomically(workspace.path / PORT_FILE, str(port))
        command = [sys.executable, "-m", "mlflow", "server", "--host", LOOPBACK, "--port", str(port), "--workers", "1"]
        command += ["--default-artifact-root", workspace.mlflow_artifacts.as_uri(), "--no-serve-artifacts"]
        command += ["--app-name", "jepaflow", "--uvicorn-opts=--no-proxy-headers"]
        env = SETTINGS | os.environ | {"MLFLOW_BACKEND_STORE_URI": tracking_uri(), "PYTHONSAFEPATH": "1"}
        with self._log.open("w") as log:
            super().__init__(["sh", "-c", KILL_ON_EOF, "sh", *command], env, log)

    def wait(self) -> None:
        wait_until_healthy(self._port, "/health", self._log, self)


def create_app() -> OwnerOnly:
    """The entry point that `--app-name` finds."""
    return OwnerOnly(pkgutil.resolve_name("mlflow.server.fastapi_app:app"), Workspace.current().secret)


def mlflow_server(workspace: Workspace, port: int | None) -> AbstractContextManager[MlflowServer | None]:
    """None where the environment names a server."""
    external = tracking_uri().startswith("http")
    if not external:
        with listen(port, last_port(workspace.path / PORT_FILE, DEFAULT_PORT), "--mlflow-port") as listener:
            port = listener.getsockname()[1]
    with uncollected():
        mlflow_client()  # creates the database under the lock, or finds out that the named server does not answer
    return contextlib.closing(MlflowServer(workspace, port)) if port and not external else contextlib.nullcontext()
