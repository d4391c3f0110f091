"""One loopback Prefect server for a workspace, shared by the processes that use it and stopped after the last.

Users hold a shared file lock, which the kernel frees even after `kill -9`; the server watches that lock.
"""

import contextlib
import fcntl
import gc
import http.client
import os
import socket
import sqlite3
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import is_damaged, is_locked, locked, write_atomically
from jepaflow.configs.support.loopback import LOOPBACK
from jepaflow.configs.support.process import Channel, Child, python_command
from jepaflow.configs.support.workspace import Workspace
from jepaflow.flows.runtime.importing import uncollected

# A first start builds the database, in about 7 s on an idle machine.
STARTUP_SECONDS = 300
SHUTDOWN_SECONDS = 30
SETTINGS = {
    # A task's states are written in batches, not in a transaction each; shutting down writes the rest.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "100",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_UI_API_URL": "/api",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}
# Time for the last user's events to pass through the server's queues.
LAST_EVENTS_SECONDS = 0.3
OBJECTS_BETWEEN_COLLECTIONS = 50_000


@dataclass(frozen=True)
class ServerFiles:
    """`port`, `log` and three locks: `alive` is the server's, `users` its users', and `turn` guards start and stop."""

    home: Path

    def __getitem__(self, name: str) -> Path:
        return self.home / f"server.{name}"


def last_port(file: Path, default: int = 0) -> int:
    try:
        return int(file.read_text())
    except (FileNotFoundError, ValueError):
        return default


def listen(wanted: int | None, last: int, option: str) -> socket.socket:
    """Unless a port is `wanted`, reuse the `last` if it is free, which keeps the links between the UIs working."""
    try:
        return socket.create_server((LOOPBACK, wanted or last))
    except (OSError, OverflowError) as error:
        if not wanted:
            return socket.create_server((LOOPBACK, 0))
        raise InputError(f"port {wanted} is in use or not allowed ({error}). Choose another with {option}.") from None


def wait_until_healthy(port: int, path: str, log: Path, child: Child | None = None) -> None:
    """Without `child`, the port is already bound: a request waits for the server, and a refusal means it died."""
    give_up = time.monotonic() + STARTUP_SECONDS
    while time.monotonic() < give_up:
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port, timeout=STARTUP_SECONDS)) as connection:
            try:
                connection.request("GET", path)
                status = connection.getresponse().status
                if status == 200 or (status == 401 and os.environ.get("PREFECT_API_AUTH_STRING")):
                    return
                if status == 401:
                    raise InputError(
                        f"{log.parent}: another user is running this server. Set JEPAFLOW_WORKSPACE to a workspace of "
                        "your own, or PREFECT_API_AUTH_STRING to the secret from their `jepaflow up --share`."
                    )
            except OSError:
                if not (child and child.is_alive()):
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
    files, child = ServerFiles(workspace.prefect), None
    try:
        with contextlib.ExitStack() as usage:
            with locked(files["turn"]):
                usage.enter_context(locked(files["users"], shared=True))
                if not is_locked(files["alive"]):
                    child = _start(files, port)
                server = PrefectServer(int(files["port"].read_text()), files)
            yield server
    finally:
        give_up = time.monotonic() + SHUTDOWN_SECONDS
        while is_locked(files["alive"]) and not is_locked(files["users"], by_readers=True):
            if time.monotonic() > give_up:
                break
            time.sleep(0.05)
        if child and not is_locked(files["alive"]):
            child.process.wait()


def _start(files: ServerFiles, port: int | None) -> Child:
    _set_aside_if_damaged(files.home / "prefect.db")
    listener = listen(port, last_port(files["port"]), "--prefect-port")
    with listener, files["alive"].open("a") as alive, files["log"].open("w") as log:
        fcntl.flock(alive, fcntl.LOCK_EX)  # the server inherits this lock, and holds it until it exits
        write_atomically(files["port"], str(listener.getsockname()[1]))
        descriptors = [listener.fileno(), alive.fileno()]
        settings = SETTINGS | {"PREFECT_SERVER_UI_STATIC_DIRECTORY": str(files.home / "ui")}
        env = settings | os.environ | {"PREFECT_HOME": str(files.home)}
        return Child(python_command(f"{__name__}:serve", files.home, *descriptors), env, log, descriptors)


def _set_aside_if_damaged(database: Path) -> None:
    """It holds only what Prefect's UI shows, and deployments that `up` registers again."""
    if database.exists() and is_damaged(database):
        database.replace(aside := database.with_name("damaged.db"))
        for log in database.parent.glob(f"{database.name}-*"):
            log.unlink()
        print(
            f"{database}: was damaged, and is made anew; the old one is {aside}. Prefect's UI loses its history. "
            "Runs and models are not affected.",
            file=sys.stderr,
        )


def serve(_parent: Channel, home: str, listener: str, alive: str) -> None:
    """The server's process. It outlives its parent for as long as another process uses it."""
    files, stopped = ServerFiles(Path(home)), threading.Event()
    server: Any = None

    def exit_when_unused() -> None:
        with contextlib.suppress(OSError):  # a workspace that was deleted has no users either
            while files["port"].exists():
                with locked(files["turn"]):  # held to the end, so that a new user waits, and then starts a new server
                    if not is_locked(files["users"], by_readers=True):
                        if server:
                            time.sleep(LAST_EVENTS_SECONDS if server.started else 0)
                            server.should_exit = True
                            stopped.wait(SHUTDOWN_SECONDS)
                        os.close(int(alive))
                        os._exit(0)
                time.sleep(0.1)
        os._exit(0)

    watcher = threading.Thread(target=exit_when_unused, daemon=True)
    watcher.start()
    with uncollected():
        import uvicorn
        from prefect.server.api.server import create_app

        from jepaflow.flows.runtime.servers.access import OwnerOnly

        # A log left by a database that was deleted would be replayed into ours; SQLite itself knows to drop it.
        if not any(files.home.glob("prefect.db*")):
            try:
                create_database(files.home / "prefect.db")
            except Exception:  # only an optimization: the server then migrates in its own way
                traceback.print_exc()
        app = OwnerOnly(create_app(), Workspace(files.home.parent).secret)
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", proxy_headers=False, timeout_graceful_shutdown=2))
    server.run([socket.socket(fileno=int(listener))])
    stopped.set()
    watcher.join(1)
    os._exit(0)


def create_database(path: Path) -> None:
    """Run Prefect's migrations in memory, where their seven thousand queries take a third of the time."""
    import sqlalchemy
    from alembic.operations import Operations
    from alembic.runtime.migration import MigrationContext
    from alembic.script import ScriptDirectory
    from prefect.server.database.alembic_commands import alembic_config
    from prefect.server.database.orm_models import AioSqliteORMConfiguration, Base

    scripts = ScriptDirectory.from_config(alembic_config())
    scripts.version_locations = [str(AioSqliteORMConfiguration().versions_dir)]
    with contextlib.closing(sqlite3.connect(":memory:")) as memory, warnings.catch_warnings(action="ignore"):
        with sqlalchemy.create_engine("sqlite://", creator=lambda: memory).connect() as connection:
            options = {"target_metadata": Base.metadata, "transaction_per_migration": True}
            context = MigrationContext.configure(connection, opts=options)
            with Operations.context(context):
                for script in reversed(list(scripts.walk_revisions())):
                    with context.begin_transaction(_per_migration=True):
                        script.module.upgrade()
            context.stamp(scripts, "head")
            connection.commit()
        write_atomically(path, memory.serialize())
