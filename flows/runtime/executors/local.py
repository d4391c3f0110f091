"""Running the sites' jobs in local worker processes, which can be killed one by one.

A fork server imports torch once, and forks a worker whenever the coordinator sends it a socket, so replacing a dead
worker takes milliseconds. When the coordinator's channel closes, the fork server kills its whole process group.
Under `jepaflow run`, the fork server is itself a fork of the coordinator, so that the two share that import too.
On macOS, where forking is unsafe, each worker is a new process.
"""

import contextlib
import importlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
import typing
from collections.abc import Generator, Mapping
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.support.credentials import without_credentials
from jepaflow.configs.support.process import Channel, Child, Fork, Message, python_command
from jepaflow.configs.support.retries import reporting_waits
from jepaflow.flows.runtime.executors.watchdog import POLL_SECONDS, Watchdog
from jepaflow.flows.runtime.importing import uncollected
from jepaflow.tasks.run.executor import Reply, SiteFailure
from jepaflow.tasks.run.jobs import DRAW_FIGURES, JOBS, job_function

# With OpenMP's default spinning, a site whose threads must share their cores with another job runs ten times slower.
THREAD_SETTINGS = {"GOMP_SPINCOUNT": "5000", "OPENBLAS_NUM_THREADS": "1"}
FORKS = sys.platform == "linux"
# Each heartbeat wakes the coordinator, which at every step would cost 3% of a small model's training.
HEARTBEAT_SECONDS = 0.1

_owns_process = False


def own_this_process() -> None:
    """For a command, before it loads numpy or torch: it takes the workers' settings, so that they can be its copies."""
    global _owns_process
    _owns_process = FORKS and "numpy" not in sys.modules
    if _owns_process:
        os.environ.update(THREAD_SETTINGS | os.environ)


class LocalExecutor:
    """Creating it starts the fork server, which loads torch while the caller goes on."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self._lock = threading.Lock()
        self._idle: list[tuple[int, Channel]] = []  # the workers without a job, each with its process id
        self._watchdog = Watchdog()
        self._slots = threading.Semaphore(1)
        self._closed = False
        self._numbers: dict[Channel, int] = {}
        self._children: list[Child | Fork] = []
        if _owns_process and not environment and "torch" not in sys.modules and threading.active_count() == 1:
            _import_jobs()
            self._children = [Fork(_fork_server_of_a_run)]
        elif FORKS:
            self._children = [self._start("fork_server")]

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for child in self._children:
            child.close()
        for _, worker in self._idle:
            worker.close()

    def limit(self, workers: int) -> None:
        self._slots = threading.Semaphore(workers)

    def call(self, job: str, request: Value, reply: type[Reply], deadline: float | None, site: str = "") -> Reply:
        with self._slots, contextlib.closing(self.start(job, request.model_dump_json())) as messages:
            return self._watchdog.reply(job, messages, reply, deadline)

    def start(self, job: str, request: str) -> Generator[Message, None, None]:
        """The messages of a job in a worker. Closing this before its last message kills the worker."""
        pid, worker = self._take_worker()
        return self._messages(pid, worker, {"job": job, "request": request, "worker": self._numbers[worker]})

    def _messages(self, pid: int, worker: Channel, call: Message) -> Generator[Message, None, None]:
        try:
            worker.send(call)
            while not (message := worker.recv() if worker.poll(POLL_SECONDS) else {}) or "alive" in message:
                yield message
        except (EOFError, ConnectionError):
            worker.close()
            message = {"died": "its process died"}
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            worker.close()
            raise
        else:
            self._idle.append((pid, worker))
        yield message

    def _take_worker(self) -> tuple[int, Channel]:
        with self._lock:
            if self._closed:
                raise RuntimeError("the run is shutting down")
            while self._idle:
                pid, worker = self._idle.pop()
                if not worker.poll():  # an idle worker's channel is readable only if it died
                    return pid, worker
                worker.close()
            worker = self._forked() if FORKS else self._spawned()
            self._numbers = {each: number for each, number in self._numbers.items() if not each.closed}
            self._numbers[worker] = min(set(range(len(self._numbers) + 1)) - set(self._numbers.values()))
            try:
                return worker.recv()["pid"], worker
            except (EOFError, ConnectionError):
                raise RuntimeError("a site's worker process did not start; its own error is above") from None

    def _forked(self) -> Channel:
        if not self._children[0].is_alive():
            self._children = [self._start("fork_server")]
        ours, theirs = socket.socketpair()
        with theirs:
            send_handle(self._children[0].channel, theirs.fileno(), self._children[0].pid)
        return Channel(ours.detach())

    def _spawned(self) -> Channel:
        self._children = [*(child for child in self._children if child.is_alive()), self._start("run_jobs")]
        return self._children[-1].channel

    def _start(self, function: str) -> Child:
        return Child(python_command(f"{__name__}:{function}"), THREAD_SETTINGS | os.environ | self._environment)


def local_executor(config: Config) -> LocalExecutor:
    return LocalExecutor()


def run_jobs(coordinator: Channel) -> None:
    from jepaflow.tasks.training.device import number_this_worker, return_freed_memory  # these load torch

    sending, last_beat = threading.Lock(), 0.0

    def send(**message: Any) -> None:
        with sending:
            coordinator.send(message)

    def heartbeat() -> None:
        nonlocal last_beat
        if time.monotonic() - last_beat > HEARTBEAT_SECONDS:
            last_beat = time.monotonic()
            send(alive=True)

    send(pid=os.getpid())
    while True:
        try:
            call = coordinator.recv()
        except EOFError:
            return
        number_this_worker(call["worker"])
        job, last_beat = job_function(call["job"]), 0.0
        try:
            request = typing.get_type_hints(job)["request"].model_validate_json(call["request"])
            with reporting_waits(lambda lost: send(alive=True, waited=lost)):
                reply = job(request, heartbeat)
        except SiteFailure as failure:  # one of the job's own processes
            send(**{"died" if failure.reason == "crash" else "error": without_credentials(failure.evidence)})
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            evidence = f"{type(error).__name__}: {error} ({frame.filename.rsplit('/', 1)[-1]}, line {frame.lineno})"
            send(error=without_credentials(evidence), errno=getattr(error, "errno", None))
        else:
            send(reply=reply.model_dump_json())
        if call["job"] != "train":  # the next round would use the same blocks again
            return_freed_memory()


def _import_jobs() -> None:
    with uncollected():
        for name in JOBS:
            job_function(name)
        importlib.import_module("torch._dynamo")  # torch's optimizers import it when first built, which takes seconds


def _fork_server_of_a_run(parent: Channel) -> None:
    with uncollected():
        job_function(DRAW_FIGURES)  # while the coordinator imports MLflow
    fork_server(parent)


def fork_server(parent: Channel) -> None:
    _import_jobs()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            with Channel(recv_handle(parent)) as coordinator:
                if os.fork() == 0:
                    try:
                        parent.close()
                        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                        run_jobs(coordinator)
                    finally:
                        os._exit(0)
    os.killpg(0, signal.SIGKILL)
