"""jepaflow as a new user meets it: from a wheel, in a folder of their own, with no server running."""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def test_the_wheel_runs_beside_the_users_own_models_and_tasks(tmp_path, small, processes_of):
    source, installed, home, folder = (tmp_path / name for name in ("source", "installed", "home", "folder"))
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", installed, source], check=True
    )
    assert {path.name for path in installed.iterdir() if not path.name.endswith("dist-info")} == {"bin", "jepaflow"}
    for package in ("jepaflow", "flows", "tasks", "models", "configs"):
        wanted = {path.relative_to(source / package) for path in (source / package).rglob("*.*")}
        place = installed / "jepaflow" / ("" if package == "jepaflow" else package)
        assert not [path for path in wanted if not (place / path).exists()]

    for name in ("models", "tasks", "configs"):
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").write_text("raise SystemExit('the user’s own package was imported')")
    (folder / "run.yaml").write_text(json.dumps(small("mine")))
    home.mkdir()
    closed = socket.socket()  # a proxy that refuses everything, as a hospital's would refuse loopback
    closed.bind(("127.0.0.1", 0))
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(("PREFECT", "JEPAFLOW", "MPL", "NO_PROXY"))
    }
    environment = inherited | {
        "PYTHONPATH": str(installed),
        "HOME": str(home),
        "HTTP_PROXY": f"http://127.0.0.1:{closed.getsockname()[1]}",
    }
    line = [installed / "bin" / "jepaflow", "run", "run.yaml", "--json"]
    done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)
    closed.close()

    assert (done.returncode, json.loads(done.stdout)["status"]) == (0, "promoted"), done.stderr
    assert "Traceback" not in done.stderr
    assert "Warning" not in done.stderr
    assert {path.name for path in folder.iterdir()} == {".jepaflow", "models", "tasks", "configs", "run.yaml"}
    assert not list(home.iterdir())
    assert not processes_of("HOME", home)
    with sqlite3.connect(folder / ".jepaflow" / "prefect" / "prefect.db") as database:
        states = database.execute("select state_type, count(*) from task_run group by 1").fetchall()
    assert states == [("COMPLETED", 46)]


def test_up_serves_both_uis_and_leaves_nothing_behind_when_killed(tmp_path, monkeypatch, processes_of, eventually):
    workspace = tmp_path / "workspace"
    monkeypatch.setenv("JEPAFLOW_WORKSPACE", str(workspace))
    with subprocess.Popen([sys.executable, "-P", "-m", "jepaflow", "up"], stdout=subprocess.PIPE, text=True) as process:
        try:
            for name in ("MLflow", "Prefect"):
                label, url = process.stdout.readline().split()
                assert (label, url.rsplit(":", 1)[0]) == (name, "http://127.0.0.1")
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
                    assert name.lower() in page.read().decode().lower()
        finally:
            process.kill()
    eventually(lambda: not processes_of("JEPAFLOW_WORKSPACE", workspace))


@pytest.mark.parametrize("option", ["--prefect-port", "--mlflow-port"])
def test_up_names_a_port_that_is_in_use(tmp_path, monkeypatch, command, option):
    monkeypatch.setenv("JEPAFLOW_WORKSPACE", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        exit_code, answer = command("up", option, port)
    assert exit_code == 2
    assert f"port {port} is in use" in answer["error"]
