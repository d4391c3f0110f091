"""The processes that do the sites' work.

One nursery process imports torch once, and forks a worker whenever the coordinator hands it a socket, so replacing a
dead worker takes milliseconds. When the coordinator's end closes, however it died, the nursery kills them all.
"""

import contextlib
import importlib
import json
import os
import signal
import socket
import sys
import threading
import traceback
import typing
from multiprocessing.connection import Connection
from typing import Any

from jepaflow.configs.support.credentials import without_credentials
from jepaflow.configs.support.retries import reporting_waits
from jepaflow.flows.runtime.importing import uncollected
from jepaflow.tasks.run.executor import SiteFailure
from jepaflow.tasks.run.jobs import JOBS, job_function


def serve(connection: Connection) -> None:
    sending = threading.Lock()

    def send(**message: Any) -> None:
        with sending:
            connection.send_bytes(json.dumps(message).encode())

    send(pid=os.getpid())
    while True:
        order = json.loads(connection.recv_bytes())
        job = job_function(order["job"])
        try:
            request = typing.get_type_hints(job)["request"].model_validate_json(order["request"])
            with reporting_waits(lambda lost: send(alive=True, waited=lost)):
                reply = job(request, lambda: send(alive=True))
        except SiteFailure as failure:  # one of the job's own processes
            send(**{"died" if failure.reason == "crash" else "error": without_credentials(failure.evidence)})
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            evidence = f"{type(error).__name__}: {error} ({frame.filename.rsplit('/', 1)[-1]}, line {frame.lineno})"
            send(error=without_credentials(evidence), errno=getattr(error, "errno", None))
        else:
            send(reply=reply.model_dump_json())


def nurse(control: socket.socket) -> None:
    with uncollected():
        for name in JOBS:
            job_function(name)
        importlib.import_module("torch._dynamo")  # torch's optimizers import it when first built, which takes seconds
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            if os.fork() == 0:
                try:
                    control.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    serve(Connection(descriptors[0]))
                finally:
                    os._exit(0)
            os.close(descriptors[0])
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    nurse(socket.socket(fileno=int(sys.argv[1])))
