"""The process that registers the deployments, and starts each of their runs in a process of its own."""

import asyncio
import contextlib
import json
import os
import signal
import socket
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
from jepaflow.configs.support.workspace import Workspace
from jepaflow.flows.runtime.servers.deployments import FLOWS, Deployment
from jepaflow.flows.runtime.session import prefect_address, prefect_session

POLL_SECONDS = 3


class Host:
    def __init__(self, link: socket.socket) -> None:
        self.link = link
        self.deployments = [Deployment.model_validate(each) for each in json.loads(link.makefile().readline())]
        self.serving, self.dismissed = threading.Event(), threading.Event()

    def reply(self, **message: str) -> None:
        with contextlib.suppress(ConnectionError):
            self.link.sendall(json.dumps(message).encode() + b"\n")

    def wait_for_dismissal(self) -> None:
        with contextlib.suppress(ConnectionError):
            self.link.recv(1)
        self.dismissed.set()
        if not self.serving.is_set():  # there is nothing to undo, and the imports would take seconds more
            os._exit(0)

    def load_flows(self) -> None:
        self.flows = {each.flow: resolve(each.flow, FLOWS, "flow") for each in self.deployments}

    async def serve(self) -> None:
        from prefect.runner import Runner

        self.serving.set()
        runner = Runner("jepaflow", query_seconds=POLL_SECONDS, prefetch_seconds=POLL_SECONDS)
        ids = [await runner.aadd_deployment(await _described(self.flows[one.flow], one)) for one in self.deployments]
        if not os.environ.get("PREFECT_API_URL"):
            await _clear_orphans(ids)
        running = asyncio.create_task(runner.start())
        while not runner.started and not running.done():
            await asyncio.sleep(0.05)
        # A service manager signals every process at once.
        signal.signal(signal.SIGTERM, lambda *_: self.dismissed.set())
        if runner.started:
            self.reply(prefect=prefect_address())
        while not self.dismissed.is_set() and not running.done():
            await asyncio.sleep(0.2)
        if runner.started:
            await runner.astop()
        await running


async def _described(flow: Any, deployment: Deployment) -> Any:
    from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
    from prefect.types.entrypoint import EntrypointType

    config, schedule = deployment.config, deployment.schedule
    alone = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
    return await flow.ato_deployment(
        deployment.name,
        parameters={"config": config, "if_changed": bool(schedule)} if config else {},
        schedules=[_schedule(schedule)] if schedule else [],
        concurrency_limit=alone if config else None,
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


def main() -> None:
    host = Host(socket.socket(fileno=int(sys.argv[1])))
    host.link.set_inheritable(False)
    threading.Thread(target=host.wait_for_dismissal, daemon=True).start()
    try:
        # A predecessor whose `up` was killed may still be pausing the schedules.
        with locked(Workspace.current().lock("scheduler")), prefect_session(host.load_flows):
            asyncio.run(host.serve())
    except InputError as error:
        host.reply(error=str(error))
    os._exit(0)


if __name__ == "__main__":
    main()
