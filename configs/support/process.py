"""Child processes that end with their parent.

Each child has a private socket to its parent. The kernel closes the parent's end however the parent dies, even by
`kill -9`, and the child takes that as its signal to stop.
"""

import contextlib
import ctypes
import gc
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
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
        self.pid = self.process.pid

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


class Fork:
    """Like a Child in its own group, but a copy of this process, with all that it has imported.

    It is safe only while this process has one thread, and torch has computed nothing.
    """

    def __init__(self, function: Callable[[Channel], None]) -> None:
        ours, theirs = socket.socketpair()
        self.channel, self._ended = Channel(ours.detach()), False
        with theirs:
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    _detach(keep=theirs.fileno())
                    function(Channel(theirs.detach()))
                except Exception:
                    traceback.print_exc()
                finally:
                    os._exit(0)

    def is_alive(self) -> bool:
        self._ended = self._ended or os.waitpid(self.pid, os.WNOHANG)[0] != 0
        return not self._ended

    def close(self) -> None:
        self.channel.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        if self.is_alive():
            os.kill(self.pid, signal.SIGKILL)  # it may not have its group yet
            os.waitpid(self.pid, 0)
            self._ended = True


def _detach(keep: int) -> None:
    """A copy must not hold its parent's locks and pipes. They are replaced, so that their numbers are not reused."""
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()
    gc.enable()
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {1, 2, keep, null}:
        os.dup2(null, descriptor)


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
