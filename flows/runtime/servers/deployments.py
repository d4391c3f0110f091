"""What `jepaflow up` serves: a deployment for each config, and one of every flow to start by hand."""

import os
import re
from collections.abc import Sequence

from jepaflow.configs.loading import PRESETS, load_config
from jepaflow.configs.schedule import ScheduleConfig
from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError
from jepaflow.flows.runtime.launch import check_startable

FLOWS = {
    "pretrain": "jepaflow.flows.pretrain:pretrain",
    "sweep": "jepaflow.flows.sweep:sweep",
    "check": "jepaflow.flows.check:check",
    "drill": "jepaflow.flows.drill:drill",
}
MANUAL = "manual"


class Deployment(Value):
    """`config` is a preset or a file, which each run reads afresh."""

    flow: str = "pretrain"
    name: str = MANUAL
    config: str | None = None
    schedule: ScheduleConfig | None = None


def plan_deployments(sources: Sequence[str]) -> list[Deployment]:
    """Errors in a config are raised now, not when its scheduled run starts."""
    planned: dict[str, Deployment] = {}
    for source in sources:
        config = load_config(source)
        try:
            check_startable(config)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
        name = re.sub(r"[/%&<>]|\.(?=py$)", "-", config.name)  # what Prefect refuses or drops
        if name in planned:
            raise InputError(f"{source}: {planned[name].config} is called {name!r} too. Give each its own `name`.")
        location = source if source in PRESETS else os.path.abspath(os.path.expanduser(source))  # noqa: PTH100, PTH111
        planned[name] = Deployment(name=name, config=location, schedule=config.schedule)
    manual = [Deployment(flow=flow) for flow in FLOWS if flow != "pretrain" or MANUAL not in planned]
    return [*planned.values(), *manual]
