"""Running the sites' work as Ray tasks."""

import collections
import contextlib
import functools
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jepaflow.configs.federation import SiteConfig
from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.support.process import Message
from jepaflow.configs.support.workspace import Workspace
from jepaflow.flows.runtime.executors.local import LocalExecutor
from jepaflow.flows.runtime.executors.ray_cluster import USER_HOME, ray_cluster
from jepaflow.flows.runtime.executors.watchdog import POLL_SECONDS, Watchdog
from jepaflow.tasks.run.executor import Reply, SiteFailure

Node = dict[str, Any]
# Counted beside the nodes: every call, whether its job has a node yet or not.
CALLS = "calls"
# Each message is an object in Ray, which costs too much to make at every batch.
HEARTBEAT_SECONDS = 0.5


class RayExecutor:
    """Ray is told to retry nothing and is never waited for without a limit."""

    def __init__(self, config: Config) -> None:
        self._config, self._workspace = config, Workspace.current().path
        self._workspace.mkdir(parents=True, exist_ok=True)
        self._watchdog = Watchdog()
        self._running: collections.Counter[str] = collections.Counter()  # our jobs, by node
        self._closed = False
        self._changed = threading.Condition()
        self._cluster = contextlib.ExitStack()
        self._cluster.enter_context(ray_cluster(config.runner.address))
        import ray

        self._ray = ray
        self._task = ray.remote(max_retries=0)(relay)
        self._gpu_task = ray.remote(max_retries=0, max_calls=1)(relay)  # only its end frees a process's GPU memory

    def limit(self, workers: int) -> None:
        """The coordinator's machine sets no limit: Ray queues what the cluster has no room for."""

    def close(self) -> None:
        with self._changed:
            self._closed = True
            # A call into Ray after its shutdown would start a new cluster, with Ray's own defaults.
            self._changed.wait_for(lambda: not self._running[CALLS])
        self._cluster.close()

    def call(self, job: str, request: Value, reply: type[Reply], deadline: float | None, site: str = "") -> Reply:
        settings = self._config.federation.named.get(site) or SiteConfig()
        with self._counted(CALLS), contextlib.ExitStack() as cleanup:
            nodes = self._nodes(settings.node)
            needs = self._needs(settings, nodes)
            task = (self._gpu_task if needs["num_gpus"] else self._task).options(name=f"{job} {site}".strip(), **needs)
            stream = task.remote(job, request.model_dump_json(), str(self._workspace), bool(settings.node))
            cleanup.callback(self._ray.cancel, stream)
            messages = self._messages(stream)
            node = self._await_node(messages, nodes, deadline or self._config.runner.patience)
            cleanup.enter_context(self._counted(node))
            self._await_worker(messages)
            return self._watchdog.reply(job, messages, reply, deadline)

    @functools.cached_property
    def _cores(self) -> int:
        from jepaflow.tasks.training.environment import current_environment

        config = self._config
        sites = config.federation.drawn(config.federation.site_count)
        return current_environment(config, sites).threads * config.train.ranks

    def _nodes(self, pinned: str | None) -> list[Node]:
        alive = [node for node in self._ray.nodes() if node["Alive"]]
        chosen = [node for node in alive if pinned is None or pinned in _names(node)]
        if not chosen:
            known = ", ".join(sorted({_names(node)[0] for node in alive})[:10])
            raise SiteFailure("crash", f"its node {pinned} is not in the Ray cluster, which has {known}")
        return chosen

    def _needs(self, settings: SiteConfig, nodes: list[Node]) -> dict[str, Any]:
        """Ray waits for ever for more cores than a node has, so a smaller node is asked for all that it has."""
        max_cores = max(node["Resources"].get("CPU", 0) for node in nodes)
        gpus = self._config.runner.gpus if settings.gpus is None else settings.gpus
        needs: dict[str, Any] = {"num_cpus": min(self._cores, max_cores) or self._cores, "num_gpus": gpus}
        if settings.node:
            if gpus > max(node["Resources"].get("GPU", 0) for node in nodes):
                raise SiteFailure("error", f"it asks for {gpus:g} GPUs, and its node {settings.node} has fewer")
            needs["label_selector"] = {"ray.io/node-id": f"in({','.join(node['NodeID'] for node in nodes)})"}
        return needs

    def _messages(self, stream: Any) -> Iterator[Message]:
        """The task's messages, with an empty one every POLL_SECONDS while it sends none."""
        ray, reference = self._ray, None
        while not self._closed:
            try:
                if reference is None and ray.wait([stream], timeout=POLL_SECONDS)[0]:
                    reference = next(stream)
                message = {} if reference is None else ray.get(reference, timeout=POLL_SECONDS)
                reference = None
            except ray.exceptions.GetTimeoutError:
                message = {}
            except ray.exceptions.RayTaskError as error:
                raise SiteFailure("error", f"{type(error.cause).__name__}: {error.cause}") from None
            except (ray.exceptions.RayError, StopIteration) as error:
                raise SiteFailure("crash", f"Ray lost its node or its process ({type(error).__name__})") from None
            yield message
        raise RuntimeError("the run is shutting down")

    def _await_node(self, messages: Iterator[Message], nodes: list[Node], seconds: float) -> str:
        """Time in the queue behind the run's own jobs does not count towards `seconds`. Returns the node's id."""
        since = time.monotonic()
        while not (message := next(messages)):
            if any(self._running[node["NodeID"]] for node in nodes):
                since = time.monotonic()
            elif time.monotonic() - since > seconds:
                raise SiteFailure("hang", f"Ray did not start it in {seconds:g} s: no node with room for it answered")
        return message["node"]

    def _await_worker(self, messages: Iterator[Message]) -> None:
        """The time that a new worker takes to load torch does not count towards the job's deadline."""
        since, seconds = time.monotonic(), self._config.runner.patience
        while not next(messages):
            if time.monotonic() - since > seconds:
                raise SiteFailure("hang", f"its worker did not start in {seconds:g} s")

    @contextlib.contextmanager
    def _counted(self, node: str) -> Iterator[None]:
        with self._changed:
            if self._closed:
                raise RuntimeError("the run is shutting down")
            self._running[node] += 1
        try:
            yield
        finally:
            with self._changed:
                self._running[node] -= 1
                self._changed.notify_all()


def _names(node: Node) -> list[str]:
    names = (node.get("Labels", {}).get("site"), node["NodeManagerHostname"], node["NodeManagerAddress"])
    return [name for name in names if name]


def relay(job: str, request: str, workspace: str, own_cache: bool) -> Iterator[Message]:
    """The Ray task. Yields its `node`, then `began`, then a local worker's messages. Cancelling it kills the job."""
    import ray

    yield {"node": ray.get_runtime_context().get_node_id()}
    if not Path(workspace).is_dir():
        yield {"began": True}
        yield {"error": f"{socket.gethostname()} cannot see the workspace {workspace}. Mount it there, at that path"}
        return
    workers = _workers(None if own_cache else workspace, os.environ.get("CUDA_VISIBLE_DEVICES"))
    with contextlib.closing(workers.start(job, request)) as messages:
        yield {"began": True}
        forwarded = 0.0
        for message in filter(None, messages):
            if message != {"alive": True} or time.monotonic() - forwarded > HEARTBEAT_SECONDS:
                forwarded = time.monotonic()
                yield message


@functools.cache
def _workers(workspace: str | None, _gpus: str | None) -> LocalExecutor:
    """They stay for the next job that Ray gives this process, and end with it."""
    settings = {"JEPAFLOW_WORKSPACE": workspace, "HOME": os.environ.get(USER_HOME)}
    return LocalExecutor({name: value for name, value in settings.items() if value})
