"""Choosing where the sites' work runs."""

import contextlib
import contextvars
from collections.abc import Iterator

from jepaflow.configs.names import resolve
from jepaflow.configs.schema import Config
from jepaflow.tasks.federation.placement import Placement

# Each takes the config and returns a Placement.
RUNNERS = {
    "local": "jepaflow.flows.runtime.workers:local_placement",
    "ray": "jepaflow.flows.runtime.ray_sites:RaySites",
    "remote": "jepaflow.tasks.remote.placement:RemoteSites",
}

_started: contextvars.ContextVar[Placement | None] = contextvars.ContextVar("placement", default=None)


@contextlib.contextmanager
def placement_for(config: Config) -> Iterator[Placement]:
    """The placement that an outer block started early, or else a new one."""
    if early := _started.get():
        yield early
        return
    with contextlib.closing(resolve(config.runner.kind, RUNNERS, "runner")(config)) as placement:
        token = _started.set(placement)
        try:
            yield placement
        finally:
            _started.reset(token)
