"""The process that registers the deployments, and starts each of their runs in a process of its own."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from jepaflow.configs.schedule import ScheduleConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import locked
from jepaflow.configs.support.names import resolve
from jepaflow.configs.support.process import Channel, Child, python_command
from jepaflow.configs.support.workspace import Workspace
from jepaflow.flows.runtime.servers.deployments import FLOWS, Deployment
from jepaflow.flows.runtime.session import prefect_address, prefect_session

# Prefect gives a run 30 s to record that it was stopped.
STOP_SECONDS = 45
POLL_SECONDS = 3


class Scheduler(Child):
    """Starts in the background. It stops its runs and itself when the channel closes."""

    def __init__(self, workspace: Workspace, deployments: Sequence[Deployment]) -> None:
        # A safe path keeps the user's folder, with its own models/ and tasks/, out of the runs' imports too.
        env = os.environ | {"JEPAFLOW_WORKSPACE": str(workspace.path), "PYTHONSAFEPATH": "1"}
        super().__init__(python_command(f"{__name__}:serve"), env, sys.stderr, grace=STOP_SECONDS)
        self.channel.send({"deployments": [deployment.model_dump() for deployment in deployments]})

    def wait(self) -> str:
        """Until the deployments are registered. Returns the address of Prefect's UI."""
        try:
            reply = self.channel.recv()
        except EOFError:
            raise OSError("the scheduler did not start; its own error is above.") from None
        if "error" in reply:
            raise InputError(reply["error"])
        return reply["prefect"]


def serve(parent: Channel) -> None:
    """The scheduler's process."""
    deployments = [Deployment.model_validate(each) for each in parent.recv()["deployments"]]
    serving, stopping = threading.Event(), threading.Event()

    def reply(**message: str) -> None:
        with contextlib.suppress(ConnectionError):
            parent.send(message)

    def stop_with_parent() -> None:
        parent.poll(None)  # it sends nothing more, so this returns when its end closes
        stopping.set()
        if not serving.is_set():  # there is nothing to undo, and the imports would take seconds more
            os._exit(0)

    async def run() -> None:
        from prefect.runner import Runner

        serving.set()
        runner = Runner("jepaflow", query_seconds=POLL_SECONDS, prefetch_seconds=POLL_SECONDS)
        ids = [await runner.aadd_deployment(await _prefect_deployment(each)) for each in deployments]
        if not os.environ.get("PREFECT_API_URL"):
            await _clear_orphans(ids)
        running = asyncio.create_task(runner.start())
        while not runner.started and not running.done():
            await asyncio.sleep(0.05)
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())  # a service manager signals every process at once
        if runner.started:
            reply(prefect=prefect_address())
        while not stopping.is_set() and not running.done():
            await asyncio.sleep(0.2)
        if runner.started:
            await runner.astop()
        await running

    threading.Thread(target=stop_with_parent, daemon=True).start()
    try:
        # An earlier scheduler, whose `up` was killed, may still be pausing the schedules.
        with locked(Workspace.current().lock("scheduler")), prefect_session(lambda: [*map(_flow, deployments)]):
            asyncio.run(run())
    except InputError as error:
        reply(error=str(error))
    os._exit(0)


def _flow(deployment: Deployment) -> Any:
    return resolve(deployment.flow, FLOWS, "flow")


async def _prefect_deployment(deployment: Deployment) -> Any:
    from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
    from prefect.types.entrypoint import EntrypointType

    config, schedule = deployment.config, deployment.schedule
    one_at_a_time = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
    return await _flow(deployment).ato_deployment(
        deployment.name,
        parameters={"config": config, "if_changed": bool(schedule)} if config else {},
        schedules=[_schedule(schedule)] if schedule else [],
        concurrency_limit=one_at_a_time if config else None,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _schedule(schedule: ScheduleConfig) -> Any:
    from prefect.schedules import Cron, Interval

    zone = schedule.timezone
    if schedule.cron:
        return Cron(schedule.cron, timezone=zone)
    # Counted from a fixed midnight, so that a restart does not put the next run off.
    midnight = datetime(2020, 1, 1, tzinfo=ZoneInfo(zone))
    return Interval(timedelta(seconds=schedule.interval or 0), anchor_date=midnight, timezone=zone)


async def _clear_orphans(ids: Sequence[UUID]) -> None:
    """Runs that a power cut left open. The server forgot their leases, so they would hold their slots for ever."""
    from prefect import get_client
    from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
    from prefect.client.schemas.filters import FlowRunFilter
    from prefect.states import Crashed

    unfinished = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}
    orphans = FlowRunFilter.model_validate({"deployment_id": {"any_": ids}, "state": unfinished})
    async with get_client() as client:
        for run in await client.read_flow_runs(flow_run_filter=orphans):
            await client.set_flow_run_state(run.id, Crashed(message="Its process was lost."), force=True)
        for deployment_id in ids:
            if limit := (await client.read_deployment(deployment_id)).global_concurrency_limit:
                await client.update_global_concurrency_limit(limit.name, GlobalConcurrencyLimitUpdate(active_slots=0))
