"""Joining a Ray cluster, or starting one that only this machine can reach."""

import contextlib
import importlib.util
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import turn_telemetry_off

CONNECT_SECONDS = 10
# Only references travel through Ray. By default it would claim a third of the memory.
OBJECT_STORE_BYTES = 100_000_000
# Ray's sockets lie 76 characters deeper, and a socket's path may have 103.
MAX_TEMP_PATH = 27
# A cluster started here has a scratch HOME. This variable hands the real one on to the sites' workers.
USER_HOME = "_JEPAFLOW_USER_HOME"
# One for the process, since Ray reads it once.
_TOKEN = secrets.token_hex(32)


@contextlib.contextmanager
def ray_cluster(address: str | None) -> Iterator[None]:
    """Import Ray only inside this. A cluster that the caller's own code has joined is used, and left as it is."""
    if not importlib.util.find_spec("ray"):
        raise InputError('runner: Ray is not installed. Install the `ray` extra: pip install ".[ray]"')
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    turn_telemetry_off()
    with contextlib.ExitStack() as stack:
        handler = signal.getsignal(signal.SIGTERM)
        if address:
            _join(address)
        else:
            parent = None if len(tempfile.gettempdir()) <= MAX_TEMP_PATH else "/tmp"
            scratch = tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True)
            _start(Path(stack.enter_context(scratch)))
        stack.callback(sys.modules["ray"].shutdown)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray's own would end the run without recording it
        yield


def _join(address: str) -> None:
    if address != "auto":
        check_address(address)
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError) as error:
        cause = str(error.__cause__ or error).splitlines()[0].rstrip(".")
        raise InputError(
            f"runner.address: cannot join Ray at {address} ({cause}). Run this on one of the cluster's nodes, with "
            "its RAY_AUTH_TOKEN."
        ) from None


def check_address(address: str) -> None:
    """Ray itself tries a dead address for minutes."""
    try:
        parts = urllib.parse.urlsplit(f"//{address}")
        if not parts.hostname or not parts.port or parts.path:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
    except ValueError:
        raise InputError(f"runner.address: {address!r} is not the head's HOST:PORT. Give that, or `auto`.") from None
    except OSError as error:
        reason = error.strerror or error
        raise InputError(f"runner.address: nothing answers at {address} ({reason}). Start Ray there.") from None


def _start(scratch: Path) -> None:
    # Unless this file is in its home, Ray asks the clouds' metadata addresses where it is, even with statistics off.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", _TOKEN)
    import ray

    # This switch, for all its name, is what keeps Ray on loopback on any system.
    changes = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "HOME": str(scratch), USER_HOME: str(Path.home())}
    with patch.dict(os.environ, changes), patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            _temp_dir=str(scratch),
        )
