"""What runs on a Ray node: one job, in the same kind of worker as on the coordinator's own machine."""

import contextlib
import functools
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from jepaflow.flows.runtime.executors.local import LocalExecutor
from jepaflow.flows.runtime.executors.ray_cluster import USER_HOME
from jepaflow.flows.runtime.executors.watchdog import Message

# Each message is an object in Ray, which costs too much to make at every batch.
BEAT_SECONDS = 0.5


def relay(job: str, request: str, workspace: str, own_cache: bool) -> Iterator[Message]:
    """Says where it was `placed`, that the job `began`, and then what the worker says. Cancelling it kills the job."""
    import ray

    yield {"placed": ray.get_runtime_context().get_node_id()}
    if not Path(workspace).is_dir():
        yield {"began": True}
        yield {"error": f"{socket.gethostname()} cannot see the workspace {workspace}. Mount it there, at that path"}
        return
    workers = _workers(None if own_cache else workspace, os.environ.get("CUDA_VISIBLE_DEVICES"))
    with contextlib.closing(workers.start(job, request)) as messages:
        yield {"began": True}
        passed_on = 0.0
        for message in filter(None, messages):
            if message != {"alive": True} or time.monotonic() - passed_on > BEAT_SECONDS:
                passed_on = time.monotonic()
                yield message


@functools.cache
def _workers(workspace: str | None, _gpus: str | None) -> LocalExecutor:
    """They stay for the next job that Ray gives this process, and end with it."""
    settings = {"JEPAFLOW_WORKSPACE": workspace, "HOME": os.environ.get(USER_HOME)}
    return LocalExecutor({name: value for name, value in settings.items() if value})
