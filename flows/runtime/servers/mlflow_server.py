"""A lean MLflow server on loopback, for the UI."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.workspace import Workspace
from jepaflow.flows.runtime.importing import uncollected
from jepaflow.flows.runtime.servers.prefect_server import LOOPBACK, listen, wait_until_healthy
from jepaflow.tasks.tracking.client import mlflow_client, tracking_uri

USUAL_PORT = 5000
PORT_FILE, LOG_FILE = "mlflow.port", "mlflow.log"
# The server's job runners take 2 GB and half a minute, and the UI does not need them.
LEAN = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
# Ends the server's process group when our end of its stdin closes, which happens even if we are killed outright.
TETHER = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@"'


@dataclass(frozen=True)
class MlflowServer:
    """Without a `process`, it is the one that the environment names."""

    workspace: Workspace
    process: "subprocess.Popen[bytes] | None" = None

    def wait(self) -> str:
        """Until it is healthy. Returns its address."""
        if self.process:
            wait_until_healthy(_last_port(self.workspace), "/health", self.workspace.path / LOG_FILE, self.process)
        return mlflow_address()

    def is_alive(self) -> bool:
        return not self.process or self.process.poll() is None


def mlflow_address() -> str:
    """Where the UI is, or will be once `jepaflow up` runs."""
    if tracking_uri().startswith("http"):
        return re.sub(r"//[^/]*@", "//", tracking_uri()).partition("?")[0].rstrip("/")
    return f"http://{LOOPBACK}:{_last_port(Workspace.current())}"


@contextlib.contextmanager
def mlflow_server(workspace: Workspace, port: int | None) -> Iterator[MlflowServer]:
    port = None if tracking_uri().startswith("http") else _free_port(workspace, port)
    with uncollected():
        mlflow_client()  # creates the database under the lock, or finds out that the named server does not answer
    if port is None:
        yield MlflowServer(workspace)
        return
    write_atomically(workspace.path / PORT_FILE, str(port))
    command = [sys.executable, "-m", "mlflow", "server", "--host", LOOPBACK, "--port", str(port), "--workers", "1"]
    places = ["--default-artifact-root", workspace.mlflow_artifacts.as_uri(), "--no-serve-artifacts"]
    with (
        (workspace.path / LOG_FILE).open("w") as output,
        subprocess.Popen(
            ["sh", "-c", TETHER, "sh", *command, *places],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
            env=LEAN | os.environ | {"MLFLOW_BACKEND_STORE_URI": tracking_uri(), "PYTHONSAFEPATH": "1"},
        ) as server,
    ):
        try:
            yield MlflowServer(workspace, server)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def _free_port(workspace: Workspace, wanted: int | None) -> int:
    try:
        # The port of last time, where it is free, keeps the links in Prefect alive.
        listener = listen(wanted or _last_port(workspace), "--mlflow-port")
    except InputError:
        if wanted:
            raise
        listener = listen(0, "--mlflow-port")
    with listener:
        return listener.getsockname()[1]


def _last_port(workspace: Workspace) -> int:
    try:
        return int((workspace.path / PORT_FILE).read_text())
    except (FileNotFoundError, ValueError):
        return USUAL_PORT
