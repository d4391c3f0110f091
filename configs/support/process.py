"""Child processes that end with their parent.

Each child has a private socket to its parent. The kernel closes the parent's end however the parent dies, even by
`kill -9`, and the child takes that as its signal to stop.
"""

import contextlib
import ctypes
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import IO, Any

Message = dict[str, Any]

PR_SET_PDEATHSIG = 1


class Channel(Connection):
    """A connection that carries JSON, not pickles."""

    def send(self, obj: Message) -> None:
        self.send_bytes(json.dumps(obj).encode())

    def recv(self) -> Message:
        return json.loads(self.recv_bytes())


class Child:
    """A process whose stdin is the other end of `channel`.

    It leads a new process group, which Ctrl-C does not reach and `close` kills whole. Without `own_group` it stays in
    ours, and so is killed along with us. `close` first gives it `grace` seconds to end by itself.
    """

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        output: IO[str] | None = None,
        pass_fds: Sequence[int] = (),
        own_group: bool = True,
        grace: float = 0,
    ) -> None:
        self._own_group, self._grace = own_group, grace
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours.detach())
        with theirs:
            self.process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                env=env,
                pass_fds=pass_fds,
                start_new_session=own_group,
            )

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def close(self) -> None:
        self.channel.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(self._grace)
        finally:
            if self._own_group:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
            self.process.wait()


def python_command(function: str, *arguments: object) -> list[str]:
    """For a Child that calls "module:function" with the Channel to its parent, and `arguments` as strings."""
    # -P keeps the user's folder, with its own models/ and tasks/, off the path.
    return [sys.executable, "-P", "-m", __name__, function, *map(str, arguments)]


if __name__ == "__main__":
    if os.getpgrp() != os.getpid():  # in the parent's group
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on
        if sys.platform == "linux":  # so that even a child that is stuck ends, and frees its GPU
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    parent = Channel(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # the child's own children must not inherit the socket
    pkgutil.resolve_name(sys.argv[1])(parent, *sys.argv[2:])
