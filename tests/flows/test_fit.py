"""A lab that trains without labels, and then labels a few more digits each day. The tests follow one another."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.datasets import load_digits

import jepaflow
from jepaflow.cli.audit import audit
from jepaflow.cli.runs import gc, runs
from jepaflow.tasks.registry.champion import champion_version
from jepaflow.tasks.registry.versions import load_model
from jepaflow.tasks.tracking.client import mlflow_client

pytestmark = pytest.mark.slow

IMAGES, DIGITS = (load_digits().images * 255 / 16).round().astype(np.uint8), load_digits().target
CHAMPION = "models:/lab@champion"


@pytest.fixture(scope="module")
def lab(workspace, small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    source, table = folder / "digits.npy", folder / "labels.csv"
    np.save(source, IMAGES[:1200])

    def label(rows, digits=DIGITS):
        table.write_text("\n".join(["name,digit", *(f"digits.npy[{row}],{digits[row]}" for row in rows)]))
        return {"data.labels": table}

    config = small(
        "lab", data={"source": str(source), "settle_seconds": 0}, train={"steps": 360}, model={"init": "champion"}
    )
    trained = jepaflow.run(config)
    assert (trained.status, trained.heads) == ("promoted", [])
    return SimpleNamespace(config=config, trained=trained, source=source, label=label)


def accuracy():
    return (jepaflow.load(CHAMPION).predict(IMAGES[1200:])["label"].astype(int) == DIGITS[1200:]).mean()


def test_too_few_labels_and_a_change_to_the_encoder_are_bad_input_and_leave_no_run(lab, workspace):
    before = workspace.runs()
    with pytest.raises(jepaflow.InputError, match=r"takes 30 labels.* has 20"):
        jepaflow.fit(CHAMPION, data=lab.source, set=lab.label(range(20)))
    with pytest.raises(jepaflow.InputError, match="--set model: is fixed"):
        jepaflow.fit(CHAMPION, set={"model.width": 8})
    assert workspace.runs() == before


def test_the_first_fit_wins_and_is_a_run_like_any_other(lab, command):
    table = lab.label(np.flatnonzero(DIGITS != 9)[:90])["data.labels"]
    exit_code, summary = command("fit", CHAMPION, "--data", lab.source, "--set", f"data.labels={table}")
    assert (exit_code, summary["status"], summary["model_uri"]) == (0, "promoted", "models:/lab/2")
    assert (summary["weights_hash"], summary["started_from"]) == (lab.trained.weights_hash, "models:/lab/1")
    assert (summary["heads"][0]["n"], len(summary["baselines"])) == (90, 2)
    assert "New heads on the encoder of" in Path(summary["report"]).read_text()
    assert mlflow_client().get_run(summary["run_id"]).data.metrics["head/digit/balanced_accuracy"] > 0.8
    assert runs().data["runs"][0]["run_id"] == summary["run_id"]
    assert audit(summary["run_id"]).data["status"] == "intact"
    with pytest.raises(jepaflow.InputError, match="has a registered model"):
        gc(summary["run_id"])
    np.testing.assert_array_equal(load_model(CHAMPION).seen, load_model("models:/lab/1").seen)
    assert 0.7 < accuracy() < 0.9


def test_an_unchanged_fit_makes_no_new_champion(lab):
    summary = jepaflow.fit(CHAMPION)
    assert (summary.status, champion_version("lab")) == ("registered", 2)


def test_a_run_whose_encoder_gains_nothing_still_delivers_its_new_class(lab):
    before = accuracy()
    idle = {"train.steps": 4, "train.lr": 1e-9, "federation.rounds": 1} | lab.label(range(120))
    lab.config = jepaflow.running.resolve_config(lab.config, None, idle)
    summary = jepaflow.run(lab.config, if_changed=True)
    assert (summary.status, summary.weights_hash) == ("promoted", lab.trained.weights_hash)
    assert "was rejected" in summary.reason and "adds the class '9'" in summary.reason
    assert [each["status"] for each in runs(limit=2).data["runs"]] == ["promoted", "rejected"]
    assert accuracy() > before + 0.03


def test_a_scheduled_run_in_which_only_labels_changed_is_a_fit(lab, workspace):
    lab.label(range(160))
    before = len(workspace.runs())
    summary = jepaflow.run(lab.config, if_changed=True)
    assert (summary.status, summary.heads[0]["n"], len(workspace.runs())) == ("promoted", 160, before + 1)
    assert summary.reason.startswith("Only the labels had changed") and summary.seconds["training"] == 0
    assert jepaflow.run(lab.config, if_changed=True).status == "skipped"


@pytest.mark.parametrize("spoiled", [0.5, 1])
def test_labels_that_make_the_head_measurably_worse_leave_the_champion(lab, spoiled):
    random, before = np.random.default_rng(0), champion_version("lab")
    digits = np.where(random.random(len(DIGITS)) < spoiled, random.permutation(DIGITS), DIGITS)
    summary = jepaflow.fit(CHAMPION, set=lab.label(range(400), digits))
    assert (summary.status, champion_version("lab")) == ("registered", before)
    assert "measurably worse" in summary.reason
    assert spoiled < 1 or "class_rarely_found" in [finding["cause"] for finding in summary.faults]
