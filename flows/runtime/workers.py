"""Placing the sites' work in local worker processes, which can be killed one by one."""

import contextlib
import contextvars
import errno
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.tasks.federation.placement import Reply, SiteFailure

# A job reports in at every batch. Without a deadline, it has hung when it is silent for many times the longest batch so
# far; the floor rides out a busy machine, and the long limit holds until there is something to compare with.
SILENCE_FACTOR = 20
SHORTEST_SILENCE = 20.0
FIRST_SILENCE = 600.0
# The sites share the coordinator's disk, so a full one fails the run, which can then resume as if unbroken.
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# With OpenMP's default spinning, a site whose threads must share their cores with another job runs ten times slower.
THREAD_SETTINGS = {"GOMP_SPINCOUNT": "5000", "OPENBLAS_NUM_THREADS": "1"}
# More threads than workers, so that the next site's task is already waiting when a worker comes free.
TASK_THREADS = 2 * (os.cpu_count() or 1) + 2


def _patience(longest_silence: float | None) -> float:
    return FIRST_SILENCE if longest_silence is None else max(SHORTEST_SILENCE, SILENCE_FACTOR * longest_silence)


@dataclass(frozen=True)
class _Worker:
    pid: int
    connection: Connection

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        self.connection.close()


class LocalWorkers:
    """A Placement. Creating it starts the nursery, which loads torch while the caller goes on."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._longest_silence: dict[str, float] = {}
        self._seats = threading.Semaphore(1)
        self._closed = False
        self._start_nursery()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._stop_nursery()
        for worker in self._idle:
            worker.connection.close()

    def limit(self, workers: int) -> None:
        self._seats = threading.Semaphore(workers)

    def call(self, job: str, request: Value, reply: type[Reply], deadline: float | None, site: str = "") -> Reply:
        with self._seats:
            return self._call(job, request, reply, deadline)

    def _call(self, job: str, request: Value, reply: type[Reply], deadline: float | None) -> Reply:
        worker = self._take()
        try:
            worker.connection.send_bytes(json.dumps({"job": job, "request": request.model_dump_json()}).encode())
            message = self._await(job, worker.connection, deadline)
        except (EOFError, ConnectionError):
            worker.connection.close()
            raise SiteFailure("crash", "its process died") from None
        except BaseException:
            worker.kill()
            raise
        self._idle.append(worker)
        if message.get("errno") in DISK_FULL:
            raise OSError(message["errno"], os.strerror(message["errno"]))
        if "error" in message:
            raise SiteFailure("error", message["error"])
        return reply.model_validate_json(message["reply"])

    def _await(self, job: str, connection: Connection, deadline: float | None) -> dict[str, Any]:
        began, heard = time.monotonic(), None
        while True:
            ready, now = connection.poll(0.2), time.monotonic()
            known, silence = self._longest_silence.get(job), now - (heard or began)
            if ready:
                if heard:  # the time until the first batch says nothing of how long a batch takes
                    self._longest_silence[job] = max(known or 0.0, silence)
                heard, message = now, json.loads(connection.recv_bytes())
                if "alive" not in message:
                    return message
            if deadline:
                if now - began > deadline:
                    raise SiteFailure("hang", f"it passed the deadline of {deadline:g} s, and was stopped")
            elif not ready and silence > _patience(known):
                raise SiteFailure("hang", f"it gave no sign of life for {silence:.0f} s, and was stopped")

    def _take(self) -> _Worker:
        with self._lock:
            if self._closed:
                raise RuntimeError("the run is shutting down")
            while self._idle:
                worker = self._idle.pop()
                if not worker.connection.poll():  # an idle worker has nothing to say, unless it died
                    return worker
                worker.connection.close()
            if self._nursery.poll() is not None:
                self._control.close()
                self._start_nursery()
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._control, [b"+"], [theirs.fileno()])
            connection = Connection(ours.detach())
            try:
                return _Worker(json.loads(connection.recv_bytes())["pid"], connection)
            except (EOFError, ConnectionError):
                raise RuntimeError("a site's worker process did not start; its own error is above") from None

    def _start_nursery(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            # -P keeps the user's folder, with its own models/ and tasks/, off the path.
            self._nursery = subprocess.Popen(
                [sys.executable, "-P", "-m", "jepaflow.flows.runtime.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=THREAD_SETTINGS | os.environ,
            )

    def _stop_nursery(self) -> None:
        self._control.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._nursery.pid, signal.SIGKILL)
        self._nursery.wait()


def local_placement(config: Config) -> LocalWorkers:
    return LocalWorkers()


_started: contextvars.ContextVar[LocalWorkers | None] = contextvars.ContextVar("site_workers", default=None)


@contextlib.contextmanager
def site_workers() -> Iterator[LocalWorkers]:
    """The workers that an outer block started early, or else new ones."""
    if early := _started.get():
        yield early
        return
    with contextlib.closing(LocalWorkers()) as workers:
        token = _started.set(workers)
        try:
            yield workers
        finally:
            _started.reset(token)
