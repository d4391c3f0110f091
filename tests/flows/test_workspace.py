"""A workspace that is copied, damaged, or on a disk that fills."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import jepaflow
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.tracking.client import experiment_id, mlflow_client

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 8, 8), np.uint8)


@pytest.fixture
def home(tmp_path, monkeypatch):
    def move_to(name):
        monkeypatch.setenv("JEPAFLOW_WORKSPACE", str(tmp_path / name))
        return Workspace.current()

    return move_to


def test_artifacts_follow_a_copy_unless_the_config_chose_their_place(home, tmp_path):
    original, elsewhere = home("it's 100%_ a"), (tmp_path / "elsewhere" / "artifacts").as_uri()
    runs = [mlflow_client().create_run(experiment_id(*each)).info.run_id for each in (["a"], ["b", elsewhere])]
    mlflow_client().log_param(runs[1], "tracking.artifacts", elsewhere)
    shutil.copytree(original.path, (copy := home("copy")).path)
    places = [mlflow_client().get_run(run).info.artifact_uri for run in runs]
    assert places == [f"{copy.mlflow_artifacts.as_uri()}/{runs[0]}/artifacts", f"{elsewhere}/{runs[1]}/artifacts"]

    content = copy.mlflow_database.read_bytes()
    for name, damaged in {"header": b"x" * 5000 + content[5000:], "cut": content[: len(content) // 3]}.items():
        home(name).place("mlflow.db").write_bytes(damaged)
        with pytest.raises(jepaflow.IntegrityError, match=r"mlflow\.db: is damaged\. Restore it"):
            jepaflow.load("models:/a@champion")


@pytest.mark.parametrize(("variable", "uri"), [("TRACKING", "databricks"), ("REGISTRY", "databricks-uc")])
def test_a_registry_that_would_refuse_the_model_is_refused_before_anything_starts(home, monkeypatch, variable, uri):
    workspace = home("unused")
    monkeypatch.setenv(f"MLFLOW_{variable}_URI", uri)
    with pytest.raises(jepaflow.InputError, match=f"MLFLOW_{variable}_URI: .* Databricks"):
        jepaflow.run()
    assert not workspace.path.exists()


@pytest.mark.slow
def test_a_run_that_fills_its_disk_goes_on_in_a_copy_whose_prefect_database_is_damaged(home, small, command, tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("a small disk takes a mount namespace")
    (tmp_path / "config.yaml").write_text(json.dumps(small("moved")))
    (tmp_path / "disk").mkdir()
    script = f"""
        mount -t tmpfs -o size=40m tmpfs disk
        {sys.executable} -P -m jepaflow run config.yaml --json & run=$!
        while kill -0 $run && ! ls disk/original/runs/*/journal/round-00002.json >/dev/null 2>&1; do sleep 0.05; done
        cat /dev/zero 2>/dev/null >disk/filling
        wait $run; code=$?
        cp -a disk/original copy; exit $code"""
    home("disk/original")
    full = subprocess.run(["unshare", "-rm", "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert full.returncode == 1 and "its disk is full" in json.loads(full.stdout)["error"]
    assert "Traceback" not in full.stderr and "--resume last" in full.stderr.splitlines()[-1]

    copy = home("copy")
    os.truncate(copy.prefect / "prefect.db", 20_000)
    for log in copy.prefect.glob("prefect.db-*"):
        log.unlink()
    exit_code, summary = command("run", "--resume", "last")
    assert (exit_code, summary["status"]) == (0, "promoted") and (copy.prefect / "damaged.db").exists()
    assert not any((tmp_path / "disk").iterdir())
    embeddings = jepaflow.load("models:/moved@champion").embed(IMAGES)

    copy.path.rename((moved := home("moved")).path)
    assert np.array_equal(jepaflow.load("models:/moved@champion").embed(IMAGES), embeddings)
    assert command("run", "--resume", "last")[1]["report"] == str(moved.find_run("last").report)
    assert command("audit", "last")[0] == 0 and not copy.path.exists()
