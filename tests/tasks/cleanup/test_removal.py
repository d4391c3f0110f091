import os
import time

import numpy as np
import pytest
from PIL import Image

from jepaflow.cli.runs import gc
from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import locked
from jepaflow.tasks.cleanup.skipping import NothingToDo, record_skip
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.tracking.client import experiment_id, mlflow_client

CONFIG = load_config("digits")


@pytest.fixture(autouse=True)
def one_store(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path_factory.getbasetemp()}/removal.db")


def aged(folder, days):
    os.utime(folder.summary, (time.time() - days * 86400,) * 2)
    return folder


def test_old_runs_go_and_whatever_is_needed_stays(workspace, past_run):
    client = mlflow_client()

    def tracked(status, **fields):
        return past_run(CONFIG, status, run_id=client.create_run(experiment_id("gc")).info.run_id, **fields)

    old, registered, unregistered = (aged(tracked(status), 40) for status in ("rejected", "promoted", "registered"))
    client.create_registered_model("kept")
    client.create_model_version("kept", "model", registered.id)
    skipped = aged(workspace.run_folder(record_skip(CONFIG, NothingToDo("No."), workspace, 0).run_id), 40)
    live, damaged = aged(tracked("rejected"), 40), tracked("rejected")
    damaged.summary.write_text("{")
    kept = {
        registered.id: "has a registered model",
        live.id: "is running",
        damaged.id: "has a summary that cannot be read",
        tracked(None).id: "can be resumed",
        aged(tracked("failed"), 40).id: "can be resumed",
        aged(tracked("aborted"), 40).id: "can be resumed",
        aged(tracked("rejected"), 29).id: "is recent",
        aged(past_run(CONFIG, "promoted", model_uri="models:/far/1"), 40).id: "registered a model in another MLflow",
    }
    with locked(live.lock):
        planned = gc(dry_run=True).data
        assert old.path.exists()
        assert gc().data == planned | {"dry_run": False}
    assert (set(planned["removed"]), planned["kept"]) == ({old.id, unregistered.id, skipped.id}, kept)
    assert {path.name for path in (workspace.path / "runs").iterdir()} == kept.keys()
    assert [client.get_run(run.id).info.lifecycle_stage for run in (old, registered)] == ["deleted", "active"]


def test_a_named_run_goes_even_if_resumable_but_never_a_live_one(workspace, past_run):
    killed, live = past_run(CONFIG, None), past_run(CONFIG, None)
    with locked(live.lock), pytest.raises(InputError, match=f"{live.id} is running, so nothing was removed"):
        gc(killed.id, live.id)
    assert gc(killed.id[:8]).data["removed"] == [killed.id]
    assert workspace.runs() == [live]


def test_prepared_data_goes_only_when_no_run_and_no_source_needs_it(workspace, past_run, tmp_path):
    config, random, prepared = load_config("images", {"data.source": tmp_path / "images"}), np.random.default_rng(0), []
    (tmp_path / "images").mkdir()
    for night, status in enumerate(("rejected", "failed", "rejected")):
        for index in range(12):
            Image.fromarray(random.integers(0, 255, (8, 8), np.uint8)).save(tmp_path / f"images/{night}-{index}.png")
        prepared.append(prepare_data(config, workspace.cache))
        past_run(config, status, prepared[-1])
    with locked(workspace.lock("cache"), shared=True):  # as by a sweep
        runs_alone = gc(older_than=0, dry_run=True).data["freed_bytes"]
    removal = gc(older_than=0).data
    assert len(removal["removed"]) == 2 and removal["freed_bytes"] > runs_alone
    assert len(list(workspace.cache.glob("v1/prepared/[!.]*"))) == 2
    resumable = prepared[1].sites[0].train
    assert len(Samples(resumable).batch(np.arange(resumable.count)).ids) == resumable.count
    assert any("0 files decoded" in note for note in prepare_data(config, workspace.cache).notes)


def test_an_empty_workspace_is_left_uncreated_and_a_negative_age_is_refused(workspace):
    assert gc().data["removed"] == [] and not workspace.path.exists()
    with pytest.raises(InputError, match="--older-than"):
        gc(older_than=-1)
