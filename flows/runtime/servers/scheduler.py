"""The process that starts deployments' runs, seen from `jepaflow up`."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TextIO

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import Workspace
from jepaflow.flows.runtime.servers.deployments import Deployment

# Prefect gives a run 30 s to record that it was stopped.
STOP_SECONDS = 45


@dataclass(frozen=True)
class Scheduler:
    process: "subprocess.Popen[bytes]"
    replies: TextIO

    def wait(self) -> str:
        """Until the deployments are registered. Returns the address of Prefect's UI."""
        reply = json.loads(self.replies.readline() or "{}")
        if "error" in reply:
            raise InputError(reply["error"])
        if not reply:
            raise OSError("the scheduler did not start; its own error is above.")
        return reply["prefect"]

    def is_alive(self) -> bool:
        return self.process.poll() is None


@contextlib.contextmanager
def scheduler(workspace: Workspace, deployments: Sequence[Deployment]) -> Iterator[Scheduler]:
    """Returns at once. The process ends its runs and itself when our socket closes, which even `kill -9` does."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", "jepaflow.flows.runtime.servers.scheduler_host", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            # A safe path keeps the user's folder, with its own models/ and tasks/, out of the runs' imports too.
            env=os.environ | {"JEPAFLOW_WORKSPACE": str(workspace.path), "PYTHONSAFEPATH": "1"},
        )
    try:
        with ours, ours.makefile() as replies:
            ours.sendall(json.dumps([deployment.model_dump() for deployment in deployments]).encode() + b"\n")
            yield Scheduler(process, replies)
    finally:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
