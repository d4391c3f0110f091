"""Waiting for a server that has stopped answering, and heartbeats during long waits."""

import errno
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from jepaflow.configs.support.credentials import without_credentials
from jepaflow.configs.support.errors import InputError, causes

Result = TypeVar("Result")

# Longer than a database's failover or a server's reboot.
DEFAULT_PATIENCE = 900.0
FIRST_PAUSE, MAX_PAUSE = 0.25, 5.0
TICK = 1.0
# By name, since the libraries are optional: Python's and requests', botocore's, aiohttp's, urllib3's, SQLAlchemy's.
NO_ANSWER = {
    *("ConnectionError", "TimeoutError", "Timeout", "ChunkedEncodingError", "RetryError"),
    *("HTTPClientError", "IncompleteReadError", "ClientConnectionError", "ClientPayloadError", "ProtocolError"),
    "DisconnectionError",
}
BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
# PostgreSQL's classes of error for a broken connection, too many of them, and a shutdown or start.
BUSY_SQL_STATES = ("08", "53", "57")

# For each thread that is inside `retry_on_outage`, whether its server has failed to answer.
_calls: dict[object, bool] = {}


class Outage(OSError):
    """A server stayed away for longer than the patience. What was committed is safe, and a run can resume."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.errno = errno.EHOSTDOWN


def patience() -> float:
    text = os.environ.get("JEPAFLOW_OUTAGE_SECONDS") or str(DEFAULT_PATIENCE)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise InputError(f"JEPAFLOW_OUTAGE_SECONDS: {text!r} is not a number of seconds. Set it to 0 or more.")
    return seconds


def _sign_of_outage(error: BaseException) -> BaseException | None:
    """The cause that says that trying again may help, if any. A refusal, such as of a password, is not one."""
    for cause in causes(error):
        if isinstance(cause, Outage):  # waited for already
            return None
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        if kinds & {"SSLError", "SSLCertVerificationError"} and "CERTIFICATE_VERIFY_FAILED" in str(cause):
            return None
        if kinds & NO_ANSWER or _status(cause) in BUSY_STATUSES:
            return cause
        if type(cause).__module__.startswith("psycopg") and kinds & {"OperationalError", "InterfaceError"}:
            return cause if _database_is_away(cause) else None
    return None


# Not tenacity: it would replace only the 5 lines of backoff here, and not the nesting or the count of waiting threads.
def retry_on_outage(server: str, call: Callable[[], Result], seconds: float | None = None) -> Result:
    """Repeat `call`, which must be safe to repeat, until `server` answers. Raises Outage after `seconds`."""
    thread, give_up, pause = threading.get_ident(), None, FIRST_PAUSE
    if thread in _calls:  # the outer call repeats, and sets the limit
        return call()
    _calls[thread] = False
    try:
        while True:
            try:
                return call()
            except Exception as error:
                if (sign := _sign_of_outage(error)) is None:
                    raise
                symptom = type(sign).__name__
            limit = patience() if seconds is None else seconds
            if give_up is None:
                give_up = time.monotonic() + limit
                if limit and not any(list(_calls.values())):
                    print(f"{without_credentials(server)} is not answering; waiting for it.", file=sys.stderr)
                _calls[thread] = True
            if time.monotonic() >= give_up:
                waited = f" for {limit:g} s" if limit else ""
                raise Outage(f"{without_credentials(server)} did not answer{waited} ({symptom})")
            time.sleep(min(pause, max(0.0, give_up - time.monotonic())))
            pause = min(2 * pause, MAX_PAUSE)
    finally:
        del _calls[thread]


@contextmanager
def busy() -> Iterator[None]:
    """For long work without batches, such as loading a network. It is reported as a wait that loses no time."""
    _calls[token := object()] = False
    try:
        yield
    finally:
        del _calls[token]


def reporting_waits(report: Callable[[float], None]) -> AbstractContextManager[None]:
    """Calls `report` each second that this process spends on a server, with the seconds that it lost to an outage."""
    return heartbeats(lambda: report(TICK * any(failing)) if (failing := list(_calls.values())) else None)


@contextmanager
def heartbeats(call: Callable[[], None]) -> Iterator[None]:
    """Calls it each second, from a thread, until the block ends."""
    over = threading.Event()

    def tick() -> None:
        while not over.wait(TICK):
            call()

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        over.set()
        ticker.join()


def _status(error: BaseException) -> int | None:
    """The HTTP status in an error of botocore's or of requests'."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None)


def _database_is_away(error: BaseException) -> bool:
    if state := getattr(error, "pgcode", None) or getattr(error, "sqlstate", None):
        return state.startswith(BUSY_SQL_STATES)
    # A failure to connect has no code, and libpq's text is all that tells a refusal.
    refusals = ("authentication failed", "no password", "does not exist", "pg_hba.conf", "permission denied")
    return not any(refusal in str(error) for refusal in refusals)
