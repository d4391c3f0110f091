"""Placing the sites' work in local worker processes, which can be killed one by one."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.flows.runtime.executors.watchdog import POLL_SECONDS, Message, Watchdog
from jepaflow.tasks.run.executor import Reply

# With OpenMP's default spinning, a site whose threads must share their cores with another job runs ten times slower.
THREAD_SETTINGS = {"GOMP_SPINCOUNT": "5000", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class _Worker:
    pid: int
    connection: Connection

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        self.connection.close()


class LocalExecutor:
    """A Placement. Creating it starts the nursery, which loads torch while the caller goes on."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._watchdog = Watchdog()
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
        with self._seats, contextlib.closing(self.start(job, request.model_dump_json())) as messages:
            return self._watchdog.reply(job, messages, reply, deadline)

    def start(self, job: str, request: str) -> Generator[Message, None, None]:
        """What is heard of a job in a worker. Closing this before its last message kills the worker."""
        return self._messages(self._take(), json.dumps({"job": job, "request": request}).encode())

    def _messages(self, worker: _Worker, order: bytes) -> Generator[Message, None, None]:
        try:
            worker.connection.send_bytes(order)
            while True:
                message = json.loads(worker.connection.recv_bytes()) if worker.connection.poll(POLL_SECONDS) else {}
                if message and "alive" not in message:
                    break
                yield message
        except (EOFError, ConnectionError):
            worker.connection.close()
            message = {"died": "its process died"}
        except BaseException:
            worker.kill()
            raise
        else:
            self._idle.append(worker)
        yield message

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
                [sys.executable, "-P", "-m", "jepaflow.flows.runtime.executors.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=THREAD_SETTINGS | os.environ | self._environment,
            )

    def _stop_nursery(self) -> None:
        self._control.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._nursery.pid, signal.SIGKILL)
        self._nursery.wait()


def local_executor(config: Config) -> LocalExecutor:
    return LocalExecutor()
