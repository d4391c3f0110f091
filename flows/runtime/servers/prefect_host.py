"""The process that hosts a workspace's Prefect server, and ends itself when nobody uses it."""

import contextlib
import gc
import os
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from jepaflow.configs.support.files import is_locked, locked
from jepaflow.flows.runtime.importing import uncollected
from jepaflow.flows.runtime.servers.prefect_server import SHUTDOWN_SECONDS, ServerFiles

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


class Host:
    def __init__(self, files: ServerFiles, alive: int) -> None:
        self.files, self.alive = files, alive
        self.server: Any = None
        self.stopped = threading.Event()

    def serve(self, listener: socket.socket) -> None:
        for name, value in (SETTINGS | {"PREFECT_SERVER_UI_STATIC_DIRECTORY": str(self.files.home / "ui")}).items():
            os.environ.setdefault(name, value)
        with uncollected():
            import uvicorn
            from prefect.server.api.server import create_app

            self._create_database()
            app = create_app()
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
        self.server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2))
        self.server.run([listener])

    def _create_database(self) -> None:
        database = self.files.home / "prefect.db"
        # A log left by a database that was deleted would be replayed into ours; SQLite itself knows to drop it.
        if any(self.files.home.glob(f"{database.name}*")):
            return
        try:
            from jepaflow.flows.runtime.servers.prefect_database import create_database

            create_database(database)
        except Exception:  # only a short cut: the server then migrates in its own way
            traceback.print_exc()

    def leave_when_alone(self) -> None:
        # A workspace that was deleted has no users either.
        with contextlib.suppress(OSError):
            while self.files["port"].exists():
                with locked(self.files["turn"]):
                    if not is_locked(self.files["users"], by_readers=True):
                        self._stop()
                time.sleep(0.1)
        os._exit(0)

    def _stop(self) -> None:
        """Called holding the turn, so that a newcomer waits, and then starts a new server."""
        if self.server and self.server.started:
            time.sleep(LAST_EVENTS_SECONDS)
        if self.server:
            self.server.should_exit = True
            self.stopped.wait(SHUTDOWN_SECONDS)
        os.close(self.alive)
        os._exit(0)


def main() -> None:
    host = Host(ServerFiles(Path(sys.argv[1])), alive=int(sys.argv[3]))
    watcher = threading.Thread(target=host.leave_when_alone, daemon=True)
    watcher.start()
    host.serve(socket.socket(fileno=int(sys.argv[2])))
    host.stopped.set()
    watcher.join(1)
    os._exit(0)


if __name__ == "__main__":
    main()
