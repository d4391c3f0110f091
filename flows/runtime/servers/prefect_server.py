"""One loopback Prefect server for a workspace, shared by whoever uses it and stopped when the last of them leaves.

Users hold a shared file lock, which the kernel frees even after `kill -9`; the server watches that lock.
"""

import contextlib
import fcntl
import http.client
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import is_locked, locked, write_atomically
from jepaflow.configs.support.workspace import Workspace

LOOPBACK = "127.0.0.1"
# A first start builds the database, in about 7 s on an idle machine.
STARTUP_SECONDS = 300
SHUTDOWN_SECONDS = 30


@dataclass(frozen=True)
class ServerFiles:
    home: Path

    def __getitem__(self, name: str) -> Path:
        return self.home / f"server.{name}"


def listen(port: int, option: str) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise InputError(f"port {port} is in use or not allowed ({error}). Choose another with {option}.") from None


def wait_until_healthy(port: int, path: str, log: Path, process: "subprocess.Popen[bytes] | None" = None) -> None:
    """Without `process`, the port is already bound: a request waits for the server, and a refusal means it died."""
    give_up = time.monotonic() + STARTUP_SECONDS
    while time.monotonic() < give_up:
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port, timeout=STARTUP_SECONDS)) as connection:
            try:
                connection.request("GET", path)
                if connection.getresponse().status == 200:
                    return
            except OSError:
                if process is None or process.poll() is not None:
                    break
        time.sleep(0.2)
    raise OSError(f"the server on port {port} did not start. See {log}.")


@dataclass(frozen=True)
class PrefectServer:
    port: int
    files: ServerFiles

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    def wait(self) -> None:
        wait_until_healthy(self.port, "/api/health", self.files["log"])

    def is_alive(self) -> bool:
        return is_locked(self.files["alive"])


@contextlib.contextmanager
def prefect_server(workspace: Workspace, port: int | None = None) -> Iterator[PrefectServer]:
    """Join the workspace's server, or start it. Returns at once; `.wait()` before the first request."""
    files, process = ServerFiles(workspace.prefect), None
    try:
        with contextlib.ExitStack() as membership:
            with locked(files["turn"]):
                membership.enter_context(locked(files["users"], shared=True))
                if not is_locked(files["alive"]):
                    process = _start(files, port)
                server = PrefectServer(int(files["port"].read_text()), files)
            yield server
    finally:
        give_up = time.monotonic() + SHUTDOWN_SECONDS
        while is_locked(files["alive"]) and not is_locked(files["users"], by_readers=True):
            if time.monotonic() > give_up:
                break
            time.sleep(0.05)
        if process and not is_locked(files["alive"]):
            process.wait()


def _start(files: ServerFiles, port: int | None) -> "subprocess.Popen[bytes]":
    try:
        # The port of last time, where it is free, keeps the links in MLflow alive.
        listener = listen(port or int(files["port"].read_text()), "--prefect-port")
    except (FileNotFoundError, ValueError):
        if port:
            raise
        listener = listen(0, "--prefect-port")
    with listener, files["alive"].open("a") as alive, files["log"].open("w") as log:
        fcntl.flock(alive, fcntl.LOCK_EX)  # the server inherits this lock, and holds it for life
        write_atomically(files["port"], str(listener.getsockname()[1]))
        descriptors = [listener.fileno(), alive.fileno()]
        return subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "jepaflow.flows.runtime.servers.prefect_host",
                str(files.home),
                *map(str, descriptors),
            ],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=descriptors,
            start_new_session=True,
            env=os.environ | {"PREFECT_HOME": str(files.home)},
        )
