import json
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import jepaflow
from jepaflow.cli.sweep import sweep
from jepaflow.configs.loading import load_config
from jepaflow.flows.runtime.executors.registry import executor_for
from jepaflow.tasks.tracking.client import mlflow_client

pytestmark = pytest.mark.slow

TINY = {
    "data": {"source": "digits", "image_size": 8, "holdout": 0.3},
    "model": {"width": 16, "depth": 2, "projector": [16, 8], "sigreg_directions": 16},
    "train": {"steps": 24, "batch_size": 16, "threads": 1},
    "workload": {"evaluations": 2, "target": 0.3},
}
SUBMISSION = """
import os, torch

def get_batch_size(workload_name):
    return 16

def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    if hyperparameters.learning_rate == 0.2:
        raise ValueError("not that rate")
    if hyperparameters.learning_rate == 0.3:
        os._exit(1)
    return {"sgd": torch.optim.SGD(model_params.parameters(), hyperparameters.learning_rate)}

def data_selection(input_queue, **rest):
    return next(input_queue)

def update_params(workload, current_param_container, model_state, batch, optimizer_state, rng, **rest):
    from algoperf import spec

    optimizer_state["sgd"].zero_grad()
    mode = spec.ForwardPassMode.TRAIN
    logits, state = workload.model_fn(current_param_container, batch, model_state, mode, rng, True)
    loss = workload.loss_fn(batch["targets"], logits)
    (loss["summed"] / loss["n_valid_examples"]).backward()
    optimizer_state["sgd"].step()
    return optimizer_state, current_param_container, state
"""


@pytest.fixture(scope="module", autouse=True)
def shared_workers(workspace):
    with executor_for(load_config(TINY)):
        yield


def children(summary):
    client = mlflow_client()
    parent = client.get_run(summary["mlflow_run_id"]).info
    runs = client.search_runs([parent.experiment_id], f"tags.`mlflow.parentRunId` = '{parent.run_id}'")
    assert sorted(run.info.run_id for run in runs) == sorted(trial["mlflow_run_id"] for trial in summary["trials"])
    return {run.info.run_name: run for run in runs}


def test_a_killed_sweep_resumes_and_its_best_config_gives_the_weights_of_its_trial(
    workspace, tmp_path, eventually, processes_of, monkeypatch
):
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps(TINY | {"name": "swept", "federation": {"sites": 2, "rounds": 2, "workers": 1}}))
    grid, kept = "train.lr=1e-2,1e30,1e-3", workspace.path / "sweeps" / "trials"
    with monkeypatch.context() as patch:
        patch.setenv("TEST_MARK", mark := uuid.uuid4().hex)
        line = [sys.executable, "-P", "-m", "jepaflow", "sweep", config, "--grid", grid, "--seeds", "2"]
        with subprocess.Popen(line) as process:
            eventually(lambda: len(list(kept.glob("*.json"))) >= 2 or process.poll() is not None, 600)
            process.kill()
    eventually(lambda: not processes_of("TEST_MARK", mark))
    before = {path: path.read_text() for path in kept.glob("*.json")}
    assert 2 <= len(before) < 6

    result = sweep(str(config), grid=(grid,), seeds=2)
    summary, runs = result.data, children(result.data)
    assert result.exit_code == 0
    assert before == {path: path.read_text() for path in before}
    assert [trial["status"] for trial in summary["trials"]] == [*["finished"] * 2, *["diverged"] * 2, *["finished"] * 2]
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    run = runs["train.lr=0.01 seed=1"]
    assert (run.data.params["train.lr"], run.data.params["seed"]) == ("0.01", "1")
    scores = mlflow_client().get_metric_history(run.info.run_id, summary["score"])
    assert sorted(point.step for point in scores) == [0, 12, 24]
    assert len(mlflow_client().search_runs([run.info.experiment_id])) == 7
    assert not mlflow_client().search_registered_models("name = 'swept'")
    assert not Path(summary["sweep_dir"], "scratch").exists()

    best = next(trial for trial in summary["trials"] if trial["point"] == summary["standings"][0]["point"])
    assert jepaflow.run(summary["best_config"]).weights_hash == best["weights_hash"]


@pytest.mark.long
def test_a_submission_is_tuned_over_a_search_space_and_a_broken_point_stops_no_other(tmp_path):
    config, space = tmp_path / "config.yaml", tmp_path / "space.json"
    config.write_text(json.dumps(TINY | {"name": "submitted"}))
    space.write_text(json.dumps([{"learning_rate": rate} for rate in (0.2, 0.3, 1e-9, 0.5)]))
    (tmp_path / "mine.py").write_text(SUBMISSION)
    settings = (f"train.optimizer={tmp_path}/mine.py", "workload.network=mlp", "train.steps=200", "views.flip=false")

    def swept(**options):
        result = sweep(str(config), set=settings, search_space=str(space), **options)
        assert result.exit_code == 1
        return result.data, children(result.data)

    first, runs = swept()
    raised, died, *_ = (trial["error"] for trial in first["trials"])
    assert ("not that rate" in raised, died) == (True, "its process died")
    assert runs["learning_rate=0.2 seed=0"].info.status == "FAILED"
    best, idle, *_ = first["standings"]
    assert (best["settings"], best["reached"], idle["reached"]) == ({"learning_rate": 0.5}, 1, 0)
    assert load_config(first["best_config"]).train.hyperparameters == {"learning_rate": 0.5}

    again, _ = swept()
    same = [old == new for old, new in zip(first["trials"], again["trials"], strict=True)]
    assert same == [False, False, True, True]
    fresh, _ = swept(fresh=True)
    assert fresh["mlflow_run_id"] != again["mlflow_run_id"] == first["mlflow_run_id"]
    assert fresh["standings"][0]["seconds"] != best["seconds"]
    assert fresh["standings"][0]["validation"] == best["validation"]
