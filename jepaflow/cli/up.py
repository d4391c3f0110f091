"""`jepaflow up`."""

import contextlib
import os
import sys
import time

from jepaflow.cli.result import Result


def up(*, mlflow_port: int | None = None, prefect_port: int | None = None) -> Result:
    """Serve the MLflow and Prefect UIs for the workspace, on this machine only, until Ctrl-C.

    Parameters
    ----------
    mlflow_port
        By default 5000, or any free port if that is taken.
    prefect_port
        By default the workspace's last, or any free port. A server that is already running keeps its own.
    """
    from jepaflow.configs.workspace import Workspace, turn_telemetry_off
    from jepaflow.flows.runtime.mlflow_server import mlflow_server
    from jepaflow.flows.runtime.prefect_server import prefect_server

    turn_telemetry_off()
    workspace, addresses = Workspace.current(), {}
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        named = os.environ.get("PREFECT_API_URL")
        prefect = None if named else stack.enter_context(prefect_server(workspace, prefect_port))
        addresses["mlflow"] = stack.enter_context(mlflow_server(workspace, mlflow_port))
        if prefect:
            prefect.wait()
        addresses["prefect"] = prefect.url if prefect else str(named).removesuffix("/").removesuffix("/api")
        print(f"MLflow   {addresses['mlflow']}\nPrefect  {addresses['prefect']}", flush=True)
        print("Ctrl-C stops them.", file=sys.stderr)
        while True:
            time.sleep(3600)
    return Result(addresses, None)
