"""Labels train a narrow encoder at two sites; then it is refitted, and challenged."""

from pathlib import Path

import pytest

import jepaflow
from jepaflow.cli.audit import audit
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.run.description import load_run
from jepaflow.tasks.tracking.client import mlflow_client

pytestmark = pytest.mark.slow
NARROW = {"data": {"holdout": 0.3}, "model": {"width": 16}, "train": {"steps": 160}, "federation": {"rounds": 2}}


@pytest.fixture(scope="module")
def tuned(workspace, small):
    return jepaflow.run(small("tuned", **NARROW, finetune={"steps": 480, "rounds": 6}))


@pytest.fixture(scope="module")
def held_out(tuned):
    return sum(site.holdout.count for site in load_run(RunFolder(Path(tuned.run_dir))).data.sites)


def test_an_encoder_that_beats_its_frozen_self_is_registered_and_says_so(tuned, held_out):
    (head,), gain = tuned.heads, tuned.finetuning["gain"]
    assert (tuned.status, tuned.finetuning["kept"]) == ("promoted", True), tuned.reason
    assert gain["ours"] == pytest.approx(head["value"]) and gain["interval"][0] > 0
    assert {(each["n"], each["protocol"]) for each in (head, *tuned.probes)} == {(held_out, "held out")}
    assert jepaflow.load(tuned.model_uri).weights_hash == tuned.weights_hash == tuned.finetuning["weights_hash"]
    version = mlflow_client().get_model_version("tuned", "1")
    assert version.tags["finetuned"] == "True" and "fine-tuned on labels" in version.description
    assert "Labels have trained this encoder" in Path(tuned.report).read_text()
    assert len(mlflow_client().get_metric_history(tuned.run_id, "finetuning/loss")) == 6
    assert audit(tuned.run_id, skip_replay=True).data["status"] == "intact"


def test_a_fit_on_it_and_a_challenger_are_scored_on_held_out_labels_only(tuned, held_out, small):
    assert jepaflow.fit(tuned.model_uri).heads[0]["n"] == held_out
    with pytest.raises(jepaflow.InputError, match=r"verification\.finetuned: is fixed"):
        jepaflow.fit(tuned.model_uri, set={"verification.finetuned": False})
    rival = jepaflow.run(small("tuned", **NARROW | {"model": {"width": 32}}))
    assert rival.heads[0]["n"] > held_out == rival.champion["gain"]["samples"]
