import json
import os
import shutil
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from jepaflow.configs.support.workspace import Workspace, turn_telemetry_off
from jepaflow.flows.runtime.servers.prefect_server import prefect_server


@pytest.fixture(scope="session")
def flow_workspace(tmp_path_factory):
    """One workspace and one Prefect server for all flow tests, since a start takes ten seconds."""
    workspace = Workspace(tmp_path_factory.mktemp("flows") / "workspace")
    turn_telemetry_off()
    with prefect_server(workspace) as server:
        yield workspace, server


@pytest.fixture(scope="module")
def workspace(flow_workspace):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JEPAFLOW_WORKSPACE", str(flow_workspace[0].path))
        yield flow_workspace[0]


@pytest.fixture(scope="session")
def small():
    """A config that really learns, in a few seconds."""

    adamw = {"optimizer": "adamw", "momentum": None, "weight_decay": 0.05}

    def config(name, **sections):
        base = {
            "extends": "digits",
            "name": name,
            "model": {"width": 32, "projector": [64, 16]},
            "views": {"rotate": 20},
            "train": {"steps": 480, "lr": 8e-3, "threads": 1} | adamw,
            "federation": {"sites": 2, "rounds": 6},
            "verification": {"every": 3},
        }
        return base | {key: base[key] | value if key in base else value for key, value in sections.items()}

    return config


@pytest.fixture(scope="session")
def command():
    """Run `jepaflow … --json` as a user would; returns its exit code and its one JSON object."""

    def run(*arguments, **options):
        line = [sys.executable, "-P", "-m", "jepaflow", *map(str, arguments), "--json"]
        done = subprocess.run(line, stdout=subprocess.PIPE, text=True, **options)
        return done.returncode, json.loads(done.stdout, parse_constant=pytest.fail)

    return run


@pytest.fixture(scope="session")
def eventually():
    def wait(condition, seconds=120, pause=0.02):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, f"the condition was not met within {seconds} s"
            time.sleep(pause)
        return value

    return wait


@pytest.fixture(scope="session")
def prefect_api():
    def call(url, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{url}/api/{path}", data, {"Content-Type": "application/json"})
        for tries_left in reversed(range(6)):
            try:
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                    return json.load(response)
            except urllib.error.HTTPError as error:
                if error.code != 503 or not tries_left:  # busy; Prefect's own client tries again too
                    raise
                time.sleep(0.5)
        return None

    return call


@pytest.fixture(scope="session")
def processes_of():
    """The live processes that were started with a given variable in their environment."""
    import psutil

    def find(name, value):
        return [
            process
            for process in psutil.process_iter(["environ", "status"])
            if (process.info["environ"] or {}).get(name) == str(value)
            and process.info["status"] != "zombie"
            and process.pid != os.getpid()
        ]

    return find


@pytest.fixture(scope="module")
def receiver():
    """A webhook on loopback. It keeps the `posts`, and responds with each status code in `answers`, then 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.answers.pop(0) if server.answers else 200)
            self.send_header("Location", server.url)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.posts, server.answers = f"http://127.0.0.1:{server.server_port}/hook", [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def http_status():
    def request(url, *options, user=None):
        if not shutil.which("curl") or (user and os.geteuid() != 0):
            pytest.skip("it takes curl, and root to act as another user")
        line = ["curl", "-qs", "--noproxy", "*", "-o", os.devnull, "-w", "%{http_code}", *options, url]
        return int(subprocess.run(line, user=user, cwd="/", stdout=subprocess.PIPE, check=True).stdout)

    return request
