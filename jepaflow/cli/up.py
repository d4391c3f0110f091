"""`jepaflow up`."""

import contextlib
import os
import sys
import time
from typing import TYPE_CHECKING

from jepaflow.cli.result import Result
from jepaflow.configs.support.errors import InputError

if TYPE_CHECKING:
    from jepaflow.flows.runtime.servers.deployments import Deployment


def up(*configs: str, mlflow_port: int | None = None, prefect_port: int | None = None, share: bool = False) -> Result:
    """Serve the MLflow and Prefect UIs on this machine only, and run the configs on their schedules, until Ctrl-C.

    Parameters
    ----------
    configs
        YAML files. One without a `schedule` is started from Prefect's UI.
    mlflow_port
        By default the workspace's last, or 5000, or any free port.
    prefect_port
        By default the workspace's last, or any free port. A server that is already running keeps its own.
    share
        Let other users of this machine in too, with a secret that is printed. They can then run code as you.
    """
    from jepaflow.configs.support.files import locked
    from jepaflow.configs.support.workspace import Workspace, turn_telemetry_off
    from jepaflow.flows.runtime.servers import access
    from jepaflow.flows.runtime.servers.deployments import plan_deployments
    from jepaflow.flows.runtime.servers.mlflow_server import mlflow_address, mlflow_server, runs_link
    from jepaflow.flows.runtime.servers.prefect_server import prefect_server
    from jepaflow.flows.runtime.servers.scheduler import Scheduler

    turn_telemetry_off()
    workspace, deployments, addresses = Workspace.current(), plan_deployments(configs), {}
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(workspace.lock("up"), wait=False))
        except BlockingIOError:
            raise InputError(
                f"{workspace.path}: is up already, and its ports are in use (MLflow: {mlflow_address()}). "
                "Stop that `jepaflow up`, and give one all the files."
            ) from None
        print("Starting MLflow and Prefect…", file=sys.stderr)
        if share:
            print(f"Other users get in with the password {access.share(workspace)}", file=sys.stderr)
        else:
            workspace.secret.unlink(missing_ok=True)
        if workspace.path.stat().st_mode & 0o011 and not share:
            print(
                f"Other users may be able to read the workspace. To stop that: chmod 700 {workspace.path}",
                file=sys.stderr,
            )
        named = os.environ.get("PREFECT_API_URL")
        prefect = None if named else stack.enter_context(prefect_server(workspace, prefect_port))
        mlflow = stack.enter_context(mlflow_server(workspace, mlflow_port))
        scheduler = stack.enter_context(contextlib.closing(Scheduler(workspace, deployments)))
        if mlflow:
            mlflow.wait()
        addresses = {"mlflow": mlflow_address(), "prefect": scheduler.wait()}
        print(f"MLflow   {addresses['mlflow']}\nPrefect  {addresses['prefect']}", flush=True)
        lines = [f"Runs     {link}"] if (link := runs_link()) else []
        lines += [_describe(each) for each in deployments if each.config]
        print(*lines, "Ctrl-C stops them.", sep="\n", file=sys.stderr)
        parts = {"Prefect's server": prefect, "MLflow's server": mlflow, "the scheduler": scheduler}
        while not (ended := [name for name, part in parts.items() if part and not part.is_alive()]):
            time.sleep(1)
        raise OSError(f"{ended[0]} has stopped. The logs are in {workspace.path}.")
    return Result(addresses, None)


def _describe(deployment: "Deployment") -> str:
    from jepaflow.configs.support.text import printable

    if not (schedule := deployment.schedule):
        when = "has no schedule; start it from Prefect's UI"
    elif schedule.cron:
        when = f"runs at {schedule.cron} ({schedule.timezone})"
    else:
        when = f"runs every {schedule.interval:,} s"
    return printable(f"{deployment.name} {when}.")
