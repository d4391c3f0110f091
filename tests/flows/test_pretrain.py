"""The real flow, against a real Prefect server and a real MLflow store."""

import json
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import jepaflow
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.run.journal import RoundEvaluation
from jepaflow.tasks.tracking.client import mlflow_client

DIGITS = (load_digits().images * 255 / 16).round().astype(np.uint8)


@pytest.fixture(scope="module")
def first(workspace, small):
    return jepaflow.run(small("it's <b>"))


@pytest.fixture
def prefect_states(flow_workspace, prefect_api, eventually):
    def states(summary):
        url = flow_workspace[1].url
        flow_run = mlflow_client().get_run(summary.run_id).data.tags["prefect.flow_run_id"]

        def finished_tasks():
            tasks = prefect_api(url, "task_runs/filter", {"flow_runs": {"id": {"any_": [flow_run]}}})
            done = any(task["name"].startswith("report") and task["end_time"] for task in tasks)
            return done and Counter((task["task_key"].rsplit("-", 1)[0], task["state_type"]) for task in tasks)

        return prefect_api(url, f"flow_runs/{flow_run}")["state"], eventually(finished_tasks)

    return states


def champion(name):
    return int(mlflow_client().get_model_version_by_alias(name, "champion").version)


def test_a_run_learns_and_becomes_champion(first):
    assert (first.status, first.model_uri, champion(first.name)) == ("promoted", "models:/it's <b>/1", 1)
    few_label = first.probes[0]
    assert few_label["trained"] > few_label["untrained"] + 0.03
    assert [site["rounds_accepted"] for site in first.sites] == [6, 6]
    assert not [finding for finding in first.faults if finding["severity"] != "info"]
    assert json.loads(Path(first.run_dir, "summary.json").read_text()) == first.model_dump()


def test_every_stage_is_a_completed_prefect_task(first, prefect_states):
    state, tasks = prefect_states(first)
    assert (state["type"], state["name"]) == ("COMPLETED", "Promoted")
    once = ("find_init", "prepare", "open_run", "shard_weights", "measure_baselines", "probe")
    once += ("fault_report", "check_drift", "verify_model", "register_model", "deliver", "draw", "report")
    repeated = {"train_site": 12, "screen_updates": 6, "aggregate_and_reshard": 6, "evaluate_site": 6, "merge_sums": 3}
    assert tasks == {(name, "COMPLETED"): count for name, count in (dict.fromkeys(once, 1) | repeated).items()}


def test_mlflow_has_one_run_with_params_curves_and_artifacts(first):
    client = mlflow_client()
    run = client.get_run(first.run_id)
    assert run.info.status == "FINISHED"
    assert run.data.params["train.lr"] == "0.008"
    assert {"parameter_count", "data_fingerprint", "code_version"} <= run.data.params.keys()
    assert run.data.tags["prefect.flow_run_id"] in run.data.tags["prefect.flow_run_url"]
    for name in ("train/loss", "train/sigreg", "train/cosine", "train/lr", "sites/site-1/loss", "federation/bytes_up"):
        steps = [point.step for point in client.get_metric_history(first.run_id, name)]
        assert sorted(steps) == [80 * 64 * number for number in range(1, 7)]
    assert sorted(point.step for point in client.get_metric_history(first.run_id, "spectral/rankme")) == [
        0,
        15360,
        30720,
    ]
    artifacts = {artifact.path for artifact in client.list_artifacts(first.run_id)}
    assert artifacts == {"config.yaml", "manifest.json", "report.html", "summary.json", "faults.json", "model"}
    assert client.get_model_version(first.name, "1").tags["journal_head"] == first.journal_head


def test_the_served_head_and_its_baselines_are_in_the_summary_mlflow_and_the_report(first):
    (head,), metrics = first.heads, mlflow_client().get_run(first.run_id).data.metrics
    assert (head["metric"], head["n"]) == ("balanced_accuracy", len(DIGITS))
    assert head["value"] == pytest.approx(np.mean(list(head["by_class"].values())))
    assert metrics["head/label/balanced_accuracy"] == head["value"]
    assert metrics["head/label/recall/8"] == head["by_class"]["8"]
    assert [each["name"] for each in first.baselines] == ["untrained encoder", "raw input"]
    assert metrics["baseline/raw_input"] == first.baselines[1]["value"]
    assert "Recall by class" in Path(first.report).read_text()


def test_mlflow_names_the_verdict_the_data_and_what_the_version_does(first):
    run, score = mlflow_client().get_run(first.run_id), f"{first.heads[0]['value']:.1%}"
    assert run.info.run_name == f"promoted {score} · it's <b> {first.run_id[:8]}"
    assert (run.data.tags["reason"], run.data.metrics["balanced_accuracy"]) == (first.reason, first.heads[0]["value"])
    assert [each.dataset.name for each in run.inputs.dataset_inputs] == ["digits"]
    description = mlflow_client().get_model_version(first.name, "1").description
    assert f"{score} balanced accuracy (95% interval" in description and "16 × 16 pixels" in description
    assert shlex.split(description.splitlines()[-1])[:3] == ["jepaflow", "predict", first.model_uri]


def test_the_report_is_one_page_and_keeps_names_as_text(first):
    page = Path(first.report).read_text()
    assert page.index("How good") < page.index("Weakest site") < page.index("jepaflow predict") < page.index("radians")
    assert page.index("promoted") < page.index("Curves by site") < page.index("Spectrum") < page.index("Nearest")
    assert "it&#39;s &lt;b&gt;" in page
    assert "it's <b>" not in page
    assert page.count("src=") == page.count('src="data:image/png') > 50


def test_the_model_loads_without_jepaflow_and_takes_any_batch(first, workspace, tmp_path):
    images = np.random.default_rng(0).random((300, 1, 16, 16), np.float32)
    np.save(tmp_path / "images.npy", images)
    script = f"""
import sys
sys.modules["jepaflow"] = None
import mlflow, numpy as np
mlflow.set_tracking_uri("sqlite:///{workspace.mlflow_database}")
model, images = mlflow.pyfunc.load_model("models:/it's <b>@champion"), np.load("images.npy")
assert (model.metadata.metadata["encoder"], model.metadata.metadata["pooling"]) == ("convnet", "flatten")
np.save("out.npy", np.concatenate([model.predict(part)["embeddings"] for part in (images[:1], images[1:])]))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), jepaflow.load(first.model_uri).embed(images), atol=1e-4)


def test_embed_writes_files_in_sorted_order(first, command, tmp_path):
    for name, image in zip(("b.png", "a.png", "c.png"), DIGITS, strict=False):
        Image.fromarray(image).save(tmp_path / name)
    exit_code, _ = command("embed", first.model_uri, tmp_path, "--out", tmp_path / "out.npz", "--tokens")
    written = np.load(tmp_path / "out.npz")
    assert (exit_code, written["weights_hash"]) == (0, first.weights_hash)
    assert written["names"].tolist() == ["a.png", "b.png", "c.png"]
    assert (written["tokens"].shape, written["embeddings"].dtype) == ((3, 4, 32), np.float32)
    np.testing.assert_allclose(
        written["embeddings"], jepaflow.load(first.model_uri).embed(DIGITS[[1, 0, 2]]), atol=1e-5
    )


def test_evaluate_repeats_the_runs_own_figures(first):
    from jepaflow.cli.evaluate import evaluate

    result = evaluate(first.model_uri, data=("digits",)).data
    assert result["probes"][0]["trained"] == pytest.approx(first.probes[0]["trained"], abs=0.005)
    assert result["spectral"]["rankme"] == pytest.approx(first.spectral["rankme"], rel=1e-4)
    assert 0.5 < result["recoverability"]["label"]["energy_ratio"] < result["recoverability"]["label"]["in_sample"]


@pytest.mark.parametrize("uri", ["models:/nothing@champion", "models:/it's <b>/9", "models:/it's <b>@x", "digits"])
def test_a_model_that_is_not_there_is_bad_input(first, uri):
    with pytest.raises(jepaflow.InputError, match=uri):
        jepaflow.load(uri)


def test_runs_lists_the_verdict(first, command):
    listed = {run["run_id"]: run for run in command("runs")[1]["runs"]}[first.run_id]
    assert (listed["status"], listed["headline"]) == ("promoted", first.verification["gain"])


@pytest.mark.slow
def test_the_same_config_gives_the_same_weights_in_any_order_and_a_tie_keeps_the_champion(first):
    again = jepaflow.run(first.run_id, set={"federation.workers": 1})
    assert again.weights_hash == first.weights_hash
    assert (again.status, again.champion["cka"], champion(first.name)) == ("registered", pytest.approx(1), 1)


def test_a_collapsing_run_stops_early_and_registers_nothing(workspace, small, prefect_states):
    summary = jepaflow.run(small("collapsing", model={"sigreg_weight": 0}, federation={"rounds": 12}))
    assert (summary.status, summary.model_uri, summary.faults[0]["cause"]) == ("aborted", None, "collapse")
    assert summary.sites[0]["rounds_accepted"] < 12
    assert not mlflow_client().search_model_versions("name = 'collapsing'")
    run = mlflow_client().get_run(summary.run_id)
    assert (run.info.status, run.data.tags["top_cause"]) == ("FAILED", "collapse")
    assert prefect_states(summary)[0]["name"] == "Aborted"


@pytest.mark.slow
def test_without_labels_a_better_model_takes_the_alias_and_a_worse_one_does_not(workspace, small):
    def run(steps):
        return jepaflow.run(small("unlabelled", data={"labels": "none"}, train={"steps": steps}))

    weak, strong, weak_again = run(240), run(960), run(240)
    assert [each.status for each in (weak, strong, weak_again)] == ["promoted", "promoted", "registered"]
    assert (strong.probes, champion("unlabelled")) == ([], 2)
    assert "not that it is useful" in strong.verification["remark"]

    idle = jepaflow.run(
        small("unlabelled", data={"labels": "none"}, model={"init": "champion"}, train={"steps": 12, "lr": 1e-9})
    )
    assert idle.status == "rejected"
    start, champions_end = (
        RoundEvaluation.read(RunFolder(Path(each.run_dir)).evaluation(number)).metrics
        for each, number in ((idle, 0), (strong, 6))
    )
    assert start["holdout/matching"] == pytest.approx(champions_end["holdout/matching"])


@pytest.mark.slow
def test_too_little_data_is_inconclusive_and_exits_3(workspace, command, tmp_path):
    np.save(tmp_path / "few.npy", DIGITS[:40])
    settings = ["--set", "train.steps=20", "--set", "federation.rounds=2", "--set", "model.width=16"]
    exit_code, summary = command("run", "images", "--data", tmp_path / "few.npy", *settings)
    assert (exit_code, summary["status"], summary["model_uri"]) == (3, "rejected", None)
    assert summary["verification"]["checks"][-1]["result"] == "inconclusive"
    assert "are needed" in summary["reason"]


@pytest.mark.slow
def test_bad_data_is_exit_2_and_leaves_no_run(workspace, command, tmp_path):
    (tmp_path / "a.png").write_text("not a picture")
    before = workspace.runs()
    exit_code, output = command("run", "images", "--data", tmp_path)
    assert (exit_code, workspace.runs()) == (2, before)
    assert "a.png" in output["error"]


def test_a_dry_run_says_what_it_picked_and_records_nothing(workspace, tmp_path):
    from jepaflow.cli.run import run

    np.savez(tmp_path / "digits.npz", images=DIGITS, labels=load_digits().target)
    before = workspace.runs()
    plan = run("images", data=(str(tmp_path / "digits.npz"),), dry_run=True).data
    assert (len(plan["input"]["channels"]), plan["labels"][0]["labelled"], workspace.runs()) == (1, 1797, before)
    assert plan["cache_bytes"] >= DIGITS.nbytes
    assert "Expected time" in plan["notes"][-1]
