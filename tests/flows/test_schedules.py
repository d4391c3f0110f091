"""Three nights of `jepaflow up`, a minute apart on a real cron line.

The tests share one server and run in order. The `long` ones pass without the others, and the others without them.
"""

import contextlib
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from jepaflow.configs.support.workspace import Workspace
from jepaflow.flows.runtime.servers.mlflow_server import runs_link
from jepaflow.tasks.run.summary import Summary
from jepaflow.tasks.tracking.client import mlflow_client

pytestmark = pytest.mark.slow
JEPAFLOW = [sys.executable, "-P", "-m", "jepaflow"]
EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "prefect.yaml"
FIRST_FILES, ALL_FILES = 1400, 1797
TIMEOUT = 900
CURVES = ".scatterlayer .trace path.js-line"
NO_ASSISTANT = 'localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true")'


def add_digits(folder, rows):
    digits = load_digits()
    for row in rows:
        path = folder / str(digits.target[row]) / f"{row}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[row] * 255 / 16).round().astype(np.uint8)).save(path)


@pytest.fixture(scope="module")
def up(tmp_path_factory, small, receiver, prefect_api, eventually):
    folder = tmp_path_factory.mktemp("scans")
    add_digits(folder / "images", range(FIRST_FILES))
    config = small(
        "scans",
        data={"source": "images", "settle_seconds": 0},
        model={"init": "champion"},
        schedule={"cron": "* * * * *", "timezone": "Asia/Kathmandu"},
        notify={"webhook": "$HOOK_URL"},
    )
    (folder / "scans.yaml").write_text(json.dumps(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JEPAFLOW_WORKSPACE", str(folder / ".jepaflow"))
        patch.setenv("HOOK_URL", receiver.url)
        with subprocess.Popen(
            [*JEPAFLOW, "up", "scans.yaml", "--share"], cwd=folder, stdout=subprocess.PIPE, text=True
        ) as process:
            try:
                mlflow, prefect = (process.stdout.readline().split()[1] for _ in range(2))

                def api(path, body=None):
                    return prefect_api(prefect, path, body)

                def flow_runs(*states):
                    runs = {"state": {"type": {"any_": states}}}
                    query = {"flow_runs": runs, "deployments": {"name": {"any_": ["scans"]}}}
                    return api("flow_runs/filter", query | {"sort": "EXPECTED_START_TIME_ASC"})

                yield SimpleNamespace(
                    folder=folder,
                    workspace=Workspace.current(),
                    process=process,
                    mlflow=mlflow,
                    prefect=prefect,
                    api=api,
                    flow_runs=flow_runs,
                    wait=lambda condition: eventually(condition, TIMEOUT, pause=1),
                    deployment=api("deployments/name/pretrain/scans"),
                )
            finally:
                process.terminate()


def night(up, number):
    """On a slow machine a scheduled run may be cancelled, since it would overlap; those do not count."""
    flow_run = up.wait(lambda: up.flow_runs("COMPLETED", "FAILED", "CRASHED")[number - 1 :])[0]
    assert flow_run["auto_scheduled"] and datetime.fromisoformat(flow_run["expected_start_time"]).second == 0
    return flow_run


def artifact(up, flow_run):
    return up.wait(lambda: up.api("artifacts/filter", {"flow_runs": {"id": {"any_": [flow_run["id"]]}}}))[0]["data"]


def start(up, deployment, **parameters):
    """As the UI's Run button does."""
    found = up.api(f"deployments/name/{deployment}")
    return up.api(f"deployments/{found['id']}/create_flow_run", {"parameters": parameters})


def ended(up, flow_run):
    def state():
        found = up.api(f"flow_runs/{flow_run['id']}")["state"]
        return found["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and found

    return up.wait(state)


@pytest.mark.long
def test_a_run_that_would_overlap_another_is_cancelled(up):
    up.wait(lambda: up.flow_runs("RUNNING"))
    assert ended(up, start(up, "pretrain/scans"))["type"] == "CANCELLED"


def test_the_file_has_its_schedule_and_every_flow_has_typed_parameters(up):
    schedule = up.deployment["schedules"][0]["schedule"]
    assert (schedule["cron"], schedule["timezone"]) == ("* * * * *", "Asia/Kathmandu")
    for flow in ("pretrain", "sweep", "check", "drill"):
        schema = up.api(f"deployments/name/{flow}/manual")["parameter_openapi_schema"]
        assert schema["properties"] and not schema.get("required")
        assert all(field.keys() & {"type", "anyOf"} and field["description"] for field in schema["properties"].values())
    with pytest.raises(urllib.error.HTTPError, match="409"):
        start(up, "drill/manual", runs="many")


def test_another_user_and_another_sites_page_are_kept_out_of_both_servers(up, http_status):
    for url in (f"{up.mlflow}/api/2.0/mlflow/registered-models/search", f"{up.prefect}/api/admin/version"):
        assert http_status(url) == http_status(url, f"-u:{up.workspace.secret.read_text()}", user="nobody") == 200
        assert http_status(url, "-HOrigin: http://elsewhere.example") == 403
        server = ("127.0.0.1", urllib.parse.urlsplit(url).port)
        with socket.create_connection(server) as owners:
            posing = f"-HX-Forwarded-For: 127.0.0.1:{owners.getsockname()[1]}"
            assert http_status(url, user="nobody") == http_status(url, posing, user="nobody") == 401
    assert up.workspace.path.stat().st_mode & 0o077 == 0


def test_a_second_up_is_refused(up, command):
    exit_code, output = command("up")
    assert exit_code == 2 and up.mlflow in output["error"]


def test_the_first_night_trains_and_promotes(up):
    first = night(up, 1)
    assert first["state_name"] == "Promoted", first["state"]["message"]
    assert int(mlflow_client().get_model_version_by_alias("scans", "champion").version) == 1
    text, run = artifact(up, first), mlflow_client().get_run(up.workspace.find_run("last").id).info
    assert "models&#58;/scans/1" in text and "\n|" in text
    assert f"({up.mlflow}/#/experiments/{run.experiment_id}/runs/{run.run_id}?workflowType=machine_learning)" in text


@pytest.fixture
def shows(up, chromium, tmp_path, eventually):
    """Opens a page, and waits until it has the texts."""
    chromium.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": NO_ASSISTANT})

    def opened(name, url, *texts):
        chromium.get(url)
        try:
            eventually(lambda: all(text in chromium.find_element("tag name", "body").text for text in texts), pause=1)
        finally:
            chromium.save_screenshot(tmp_path / f"{name}.png")

    return opened


def test_chromium_shows_a_verdict_in_the_list_and_leads_to_its_report_flow_run_and_version(up, chromium, shows):
    night(up, 1)
    summary = Summary.read(up.workspace.runs()[-1].summary)
    title, score = f"scans {summary.run_id[:8]}", f"{summary.heads[0]['value']:.1%} balanced accuracy"
    chromium.set_window_size(2000, 900)
    shows("list", runs_link(), title, "promoted", score, summary.reason, "images", "v1")
    run = chromium.find_element("partial link text", title).get_attribute("href")
    shows("run", run, f"Promoted: {summary.reason}", "Flow run in Prefect")
    report, flow_run = (
        chromium.find_element("link text", text).get_attribute("href") for text in ("Report", "Flow run in Prefect")
    )
    shows("report", report, "report.html", "Path:")
    shows("flow-run", flow_run, title, "Promoted")
    shows(
        "version", f"{up.mlflow}/#/models/scans/versions/1", score, "Classes: 0, 1", "jepaflow predict models:/scans/1"
    )


def test_the_second_night_skips(up):
    second = night(up, 2)
    assert (second["state_type"], second["state_name"]) == ("COMPLETED", "Skipped")
    (first,) = up.workspace.runs()
    assert first.id[:8] in artifact(up, second)


def test_chromium_opens_a_rejected_run_on_its_reason(up, shows):
    flow_run = start(
        up,
        "pretrain/manual",
        config="scans.yaml",
        set=["name=idle", "train.steps=12", "train.lr=1e-7", "notify.webhook=null"],
    )
    assert ended(up, flow_run)["name"] == "Rejected"
    shows(
        "rejected", f"{up.prefect}/v2/runs/flow-run/{flow_run['id']}", "Rejected: Training hardly changed the encoder"
    )


@pytest.fixture(scope="module")
def concurrent_run(up, small, eventually):
    """A run from the command line that learns nothing, paused in mid-training while the third night's goes on."""
    config = small("beside", train={"steps": 60, "lr": 1e-7}, notify={"webhook": "$HOOK_URL"})
    (up.folder / "beside.yaml").write_text(json.dumps(config))

    def folder():
        return next((run for run in up.workspace.runs() if "name: beside" in run.config.read_text()), None)

    night(up, 2)
    add_digits(up.folder / "images", range(FIRST_FILES, ALL_FILES))
    scans = json.loads((up.folder / "scans.yaml").read_text())
    scans["train"]["steps"] *= 4  # so that the third night beats the champion by a clear margin
    (up.folder / "scans.yaml").write_text(json.dumps(scans))
    up.wait(lambda: up.flow_runs("PENDING", "RUNNING"))
    up.api(f"deployments/{up.deployment['id']}/pause_deployment", {})
    line = [*JEPAFLOW, "run", "beside.yaml", "--if-changed", "--json"]
    with subprocess.Popen(line, cwd=up.folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            journal = up.wait(folder).journal
            eventually(lambda: len(list(journal.glob("*"))) > 3, TIMEOUT)
            with contextlib.closing(sqlite3.connect(up.workspace.mlflow_database, timeout=TIMEOUT)) as database:
                database.execute("begin exclusive")  # so that it is not paused while it holds the lock
                process.send_signal(signal.SIGSTOP)
            yield process
        finally:
            process.kill()


@pytest.mark.long
def test_the_third_night_decodes_the_new_files_and_is_compared_with_the_champion(up, concurrent_run):
    third = night(up, 3)
    folder = next(run for run in up.workspace.runs() if "name: scans" in run.config.read_text())
    summary, notes = Summary.read(folder.summary), json.loads(folder.start.read_text())["data"]["notes"]
    assert any(f"{ALL_FILES - FIRST_FILES} files decoded, 1,400 reused" in note for note in notes)
    assert (summary.started_from, summary.champion["against"]) == ("models:/scans/1", "models:/scans/1")
    assert (third["state_name"], summary.model_uri) == ("Promoted", "models:/scans/2")
    assert int(mlflow_client().get_model_version_by_alias("scans", "champion").version) == 2
    assert concurrent_run.poll() is None


@pytest.mark.long
def test_chromium_shows_two_curves_the_alias_and_the_scheduled_run(up, chromium, shows):
    runs = mlflow_client().search_runs([mlflow_client().get_experiment_by_name("scans").experiment_id])
    view = {
        "runs": [run.info.run_id for run in runs],
        "experiments": [runs[0].info.experiment_id],
        "metric": "train/loss",
        "plot_metric_keys": ["train/loss"],
    }
    query = "&".join(f"{key}={urllib.parse.quote(json.dumps(value))}" for key, value in view.items())
    legend = [f"{run.info.run_name} (train/loss)" for run in runs]
    shows("curves", f"{up.mlflow}/#/metric?{query}&x_axis=step", "Comparing 2 Runs", *legend)
    assert len({line.get_attribute("d") for line in chromium.find_elements("css selector", CURVES)}) == 2
    shows("alias", f"{up.mlflow}/#/models", "scans", "@ champion", "Version 2")
    shows("prefect", f"{up.prefect}/v2/runs?flow-run-search=scans", "auto-scheduled", "Promoted", "Skipped")


@pytest.mark.long
def test_the_docs_prefect_yaml_runs_on_a_work_pool(up):
    (up.folder / "prefect.yaml").write_text(EXAMPLE.read_text().replace("/srv/scans", str(up.folder)))
    environment = os.environ | {"PREFECT_API_URL": f"{up.prefect}/api", "PREFECT_HOME": str(up.folder / "worker")}
    del environment["JEPAFLOW_WORKSPACE"]

    def prefect(*arguments):
        subprocess.run([sys.executable, "-m", "prefect", *arguments], cwd=up.folder, env=environment, check=True)

    prefect("work-pool", "create", "jepaflow", "--type", "process")
    prefect("--no-prompt", "deploy", "--all")
    flow_run = start(up, "pretrain/scans-on-a-pool")
    prefect("worker", "start", "--pool", "jepaflow", "--run-once")
    state = ended(up, flow_run)
    assert state["name"] == "Skipped" and "promoted" in state["message"]


@pytest.mark.long
def test_a_run_outlives_up_and_posts_its_rejection_and_leaves_no_process(up, concurrent_run, receiver, processes_of):
    up.process.terminate()
    assert up.process.wait(TIMEOUT) == 0
    with pytest.raises(OSError, match="refused"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(up.mlflow)
    assert up.api("health")

    concurrent_run.send_signal(signal.SIGCONT)
    summary = json.loads(concurrent_run.communicate(timeout=TIMEOUT)[0])
    assert (concurrent_run.returncode, summary["status"]) == (3, "rejected")
    (post,) = receiver.posts
    assert (post["name"], post["status"], post["run_id"]) == ("beside", "rejected", summary["run_id"])

    up.wait(lambda: not processes_of("JEPAFLOW_WORKSPACE", up.workspace.path))
    with contextlib.closing(sqlite3.connect(up.workspace.prefect / "prefect.db")) as database:
        states = database.execute("select state_type, state_name from flow_run where name like 'beside %'").fetchall()
        tasks = database.execute("select distinct state_type from task_run").fetchall()
    assert (states, tasks) == ([("FAILED", "Rejected")], [("COMPLETED",)])
    assert "locked" not in (up.workspace.path / "mlflow.log").read_text()
