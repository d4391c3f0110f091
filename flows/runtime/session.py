"""What a flow needs when it is started from a command or from Python: a Prefect server, and quiet logging."""

import contextlib
import errno
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from jepaflow.configs.support.credentials import without_credentials
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.loopback import LOOPBACK
from jepaflow.configs.support.workspace import Workspace, turn_telemetry_off
from jepaflow.flows.runtime.importing import uncollected
from jepaflow.flows.runtime.servers.prefect_server import prefect_server

if TYPE_CHECKING:
    from prefect.states import State

# A failed run frees its scratch files, so a disk that was full may have a little room again.
MIN_FREE_BYTES = 8 << 20


@contextlib.contextmanager
def prefect_session(meanwhile: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Import Prefect only inside this. `meanwhile` runs while the workspace's server starts."""
    workspace = Workspace.current()
    turn_telemetry_off()
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_LOGGING_LEVEL", "WARNING")
    with _naming_a_full_disk(workspace), contextlib.ExitStack() as stack:
        server = None if os.environ.get("PREFECT_API_URL") else stack.enter_context(prefect_server(workspace))
        if server:
            _bypass_proxies()
        # Prefect reads its home as it is imported; by default it would write to the user's.
        os.environ.setdefault("PREFECT_HOME", str(workspace.prefect))
        with contextlib.nullcontext() if "prefect.flows" in sys.modules else uncollected():
            from prefect import settings
            from prefect.events.worker import EventsWorker
            from prefect.logging.handlers import APILogWorker

            logging.getLogger("prefect._internal").setLevel(logging.CRITICAL)
            meanwhile()
        if server:
            server.wait()
            stack.enter_context(settings.temporary_settings({"api.url": f"{server.url}/api", "ui_url": server.url}))
        else:
            _check_named_server()
        stack.callback(EventsWorker.drain_all, timeout=30)
        stack.callback(APILogWorker.drain_all, timeout=30)
        yield


def prefect_address() -> str:
    """Where the UI is, inside a session."""
    from prefect.settings import get_current_settings

    return without_credentials(get_current_settings().ui_url or "")


def outcome(state: "State") -> Any:
    """What a flow returned, even in a state that Prefect shows as failed; what it raised is raised again."""
    result = state.result(raise_on_failure=False)
    if isinstance(result, BaseException):
        raise result
    return result


@contextlib.contextmanager
def _naming_a_full_disk(workspace: Workspace) -> Iterator[None]:
    """It shows first as an error of Prefect's server, of SQLite or of a site. A write tells of a quota too."""
    try:
        yield
    except InputError:
        raise
    except Exception:
        try:
            with tempfile.TemporaryFile(dir=workspace.path) as file:
                file.write(os.urandom(MIN_FREE_BYTES))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(
                    f"{workspace.path}: its disk is full. Free some space; `jepaflow gc --dry-run` shows what can go. "
                    "Then give the command again, or go on with a run: jepaflow run --resume last"
                ) from None
        raise


def _check_named_server() -> None:
    from prefect import get_client

    try:
        with get_client(sync_client=True) as client:
            client.hello().raise_for_status()
    except Exception as error:
        url, why = without_credentials(os.environ["PREFECT_API_URL"]), type(error).__name__
        raise InputError(f"PREFECT_API_URL: Prefect does not answer at {url} ({why}). Check it, or unset it.") from None


def _bypass_proxies() -> None:
    """Prefect's client would send even loopback requests to HTTP_PROXY."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if exempt != "*" and LOOPBACK not in exempt.split(","):
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exempt},{LOOPBACK}".lstrip(",")))
