"""Choosing where the sites' work runs."""

import contextlib
import contextvars
from collections.abc import Iterator

from jepaflow.configs.schema import Config
from jepaflow.configs.support.names import resolve
from jepaflow.tasks.run.executor import Executor, InProcess

# Each takes the config and returns an Executor.
RUNNERS = {
    "local": "jepaflow.flows.runtime.executors.local:local_executor",
    "ray": "jepaflow.flows.runtime.executors.ray_executor:RayExecutor",
    "remote": "jepaflow.tasks.remote.coordinator:RemoteExecutor",
}

_started: contextvars.ContextVar[Executor | None] = contextvars.ContextVar("executor", default=None)


@contextlib.contextmanager
def executor_for(config: Config, *, trains: bool = True) -> Iterator[Executor]:
    """The executor that an outer block started early, or else a new one. Only training is worth local workers."""
    if early := _started.get():
        yield early
        return
    here = not trains and config.runner.kind == "local"
    with contextlib.closing(
        InProcess() if here else resolve(config.runner.kind, RUNNERS, "runner")(config)
    ) as executor:
        token = _started.set(executor)
        try:
            yield executor
        finally:
            _started.reset(token)
