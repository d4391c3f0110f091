"""A lean MLflow server on loopback, for the UI."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator

from jepaflow.configs.errors import InputError
from jepaflow.configs.workspace import Workspace
from jepaflow.flows.runtime.prefect_server import LOOPBACK, listen, wait_until_healthy
from jepaflow.tasks.tracking.client import mlflow_client, tracking_uri

USUAL_PORT = 5000
# The server's job runners take 2 GB and half a minute, and the UI does not need them.
LEAN = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
# Ends the server's process group when our end of its stdin closes, which happens even if we are killed outright.
TETHER = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@"'


def mlflow_address() -> str:
    """Where the UI is, or will be once `jepaflow up` runs."""
    if tracking_uri().startswith("http"):
        return re.sub(r"//[^/]*@", "//", tracking_uri()).partition("?")[0].rstrip("/")
    return f"http://{LOOPBACK}:{_last_port(Workspace.current())}"


def _last_port(workspace: Workspace) -> int:
    try:
        return int((workspace.path / "mlflow.port").read_text())
    except (FileNotFoundError, ValueError):
        return USUAL_PORT


@contextlib.contextmanager
def mlflow_server(workspace: Workspace, port: int | None) -> Iterator[str]:
    """Yields the address once it is healthy; a server that the environment names is used as it is."""
    if tracking_uri().startswith("http"):
        yield tracking_uri()
        return
    try:
        listener = listen(port or USUAL_PORT, "--mlflow-port")
    except InputError:
        if port:
            raise
        listener = listen(0, "--mlflow-port")
    with listener:
        port = int(listener.getsockname()[1])
    mlflow_client()  # creates the database, under the lock
    command = [
        sys.executable,
        "-P",
        "-m",
        "mlflow",
        "server",
        "--host",
        LOOPBACK,
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    places = ["--default-artifact-root", workspace.mlflow_artifacts.as_uri(), "--no-serve-artifacts"]
    log = workspace.path / "mlflow.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            ["sh", "-c", TETHER, "sh", *command, *places],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=workspace.path,
            start_new_session=True,
            env=LEAN | os.environ | {"MLFLOW_BACKEND_STORE_URI": tracking_uri()},
        ) as server,
    ):
        try:
            wait_until_healthy(port, "/health", log, server)
            yield f"http://{LOOPBACK}:{port}"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
