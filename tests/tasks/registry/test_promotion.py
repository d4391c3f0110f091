"""Growing data: starting from the champion, challenging it, and moving the alias by hand."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from sklearn.metrics import balanced_accuracy_score

import jepaflow
from jepaflow.cli.champion import promote, rollback
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.registry.champion import champion_version, moves
from jepaflow.tasks.registry.initial_weights import resolve_init
from jepaflow.tasks.registry.versions import load_model
from jepaflow.tasks.tracking.client import mlflow_client

pytestmark = pytest.mark.slow

STANDING_STILL = {"train.lr": 1e-9}


@pytest.fixture(scope="module")
def month(lab):
    """A short first night; then more files, a larger hold-out, and a config whose model has been edited."""
    first = lab.train("growing", {"model.init": "champion", "train.steps": 30}, count=1200)
    first.registration = first.register()
    edited = {"model.init": "champion", "model.width": 64, "data.image_size": 8, "data.holdout": 0.3}
    second = lab.train("growing", edited | {"train.steps": 400})
    second.registration = second.register()
    return SimpleNamespace(first=first, second=second)


def ids(trained, part):
    return set(Samples(getattr(trained.run.data.sites[0], part)).ids.tolist())


def test_without_a_champion_the_first_run_starts_from_scratch(month):
    assert month.first.run.starting_point is None
    assert month.first.registration.promoted
    assert "no champion yet" in month.first.run.data.notes[-1]


def test_the_next_run_starts_from_the_champions_weights_shape_and_preprocessing(month):
    first, second = month.first, month.second
    assert second.run.starting_point.source == "models:/growing/1"
    assert second.first.weights_hash == first.last.weights_hash
    assert (second.run.data.spec, second.run.config.model.width) == (first.run.data.spec, 32)
    assert any("model.width=32, data.image_size=16" in note for note in second.run.data.notes)


def test_a_run_that_beats_its_start_passes_and_takes_the_alias(month):
    assert {check.result for check in month.second.checks().values()} == {"pass"}
    comparison = month.second.registration.comparison
    assert (comparison.won, comparison.against) == (True, "models:/growing/1")
    assert comparison.gain.metric.startswith("balanced accuracy")


def test_a_larger_hold_out_does_not_take_in_what_the_champion_trained_on(month, lab):
    first, second = month.first, month.second
    assert not ids(second, "holdout") & ids(first, "train")
    assert len(ids(first, "holdout")) < len(ids(second, "holdout"))
    assert ids(first, "train") | ids(second, "train") <= set(load_model("models:/growing/2").seen.tolist())

    rival = lab.train("growing", {"data.holdout": 0.6})
    comparison = rival.register().comparison
    assert not comparison.won

    without_labels = {"data.holdout": 0.6, "data.labels": "none"}
    lab.train("unlabelled-growing", {"data.labels": "none", "data.holdout": 0.3}).register()
    wider = lab.train("unlabelled-growing", without_labels)
    assert wider.register().comparison.gain.samples == pytest.approx(0.3 * len(lab.labels), abs=50)
    assert len(ids(wider, "holdout")) > 0.5 * len(lab.labels)


def test_beating_the_untrained_twin_is_not_enough_and_a_tie_keeps_the_champion(month, lab):
    idle = lab.train("growing", {"model.init": "champion"} | STANDING_STILL)
    checks = idle.checks()
    assert checks["gain_over_untrained"].result == "pass"
    assert (checks["gain_over_start"].result, checks["encoder_moved"].result) == ("fail", "fail")
    assert (idle.register().promoted, champion_version("growing")) == (False, 2)


def labels_of_the_first(count, lab, folder, column="digit"):
    source = lab.config("growing").data.source.rpartition("/")[2]
    rows = [f"{source}[{row}],{label}" for row, label in enumerate(lab.labels[:count])]
    (folder / "labels.csv").write_text("\n".join([f"file,{column}", *rows]))
    return {"data.labels": folder / "labels.csv"}


@pytest.mark.parametrize("count", [30, 120])
def test_from_30_labels_on_all_of_them_decide_the_champion(month, lab, tmp_path, count):
    changes = {"model.init": "champion"} | labels_of_the_first(count, lab, tmp_path)
    scarce = lab.train("growing", changes | STANDING_STILL)
    assert (scarce.probing.probes[0].protocol, scarce.probing.probes[0].n) == ("cross-validated", count)
    comparison = scarce.register().comparison
    assert "Only this version predicts the label 'digit'" in comparison.reason
    assert (comparison.gain.metric, comparison.gain.samples) == ("balanced accuracy on digit", count)


def test_a_better_encoder_with_far_fewer_labels_must_beat_the_head_that_the_champion_serves(month, lab, tmp_path):
    lab.train("served", {"model.init": "models:/growing/1"} | STANDING_STILL).register()
    changes = {"model.init": "models:/growing/2"} | labels_of_the_first(60, lab, tmp_path, "label")
    comparison = lab.train("served", changes | STANDING_STILL).register().comparison
    assert not comparison.won and "with its own head" in comparison.reason
    served = jepaflow.load("models:/served/1").predict(lab.images[:60])["label"].astype(int)
    assert comparison.gain.theirs == pytest.approx(balanced_accuracy_score(lab.labels[:60], served))


def test_a_model_that_loses_to_raw_pixels_is_registered_and_keeps_off_the_alias(lab):
    registration = lab.train("narrow", {"model.width": 8, "model.pooling": "mean", "train.steps": 30}).register(
        beaten=True
    )
    assert (registration.model_uri, registration.promoted, champion_version("narrow")) == (
        "models:/narrow/1",
        False,
        None,
    )
    assert "is better" in registration.comparison.reason


def test_a_model_without_a_head_never_replaces_a_classifier(month, lab):
    unlabelled = lab.train("growing", {"model.init": "champion", "data.labels": "none"})
    assert "it predicts a label" in unlabelled.register().comparison.reason


def test_of_two_runs_that_finish_together_the_better_is_champion(month, lab):
    lab.train("race").register()
    worse, better = (lab.train("race", {"model.init": f"models:/growing/{n}"} | STANDING_STILL) for n in (1, 2))
    for trained in (worse, better):
        trained.register(promote=False)
    comparing, finished = threading.Event(), threading.Event()

    class Slow:
        """The worse run has read who the champion is, and gives the better one every chance to overtake it."""

        def call(self, *job):
            comparing.set()
            finished.wait(2)
            return lab.here.call(*job)

    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(worse.register, executor=Slow())
        assert comparing.wait(60)
        assert better.register().promoted
        finished.set()
    assert slow.result().promoted
    assert [(move.previous, move.version) for move in moves("race")] == [(None, 1), (1, 2), (2, 3)]
    assert champion_version("race") == 3


def test_promote_and_rollback_are_recorded_and_rollbacks_go_further_back(month):
    assert promote("models:/growing/3", reason="to try it").data["moved"]
    assert not promote("models:/growing@champion").data["moved"]
    assert [rollback("growing").data["model_uri"] for _ in range(2)] == ["models:/growing/2", "models:/growing/1"]
    with pytest.raises(InputError, match="no earlier champion"):
        rollback("growing")
    history = moves("growing")
    assert [move.action for move in history] == ["run", "run", "promote", "rollback", "rollback"]
    assert (history[1].by, history[2].reason) == (month.second.folder.id, "to try it")

    mlflow_client().set_registered_model_alias("growing", "champion", "3")  # as in MLflow's UI
    assert rollback("models:/growing@champion").data["model_uri"] == "models:/growing/1"
    with pytest.raises(InputError, match="Did you mean 'growing'"):
        rollback("groing")
    with pytest.raises(InputError, match="no such version"):
        promote("models:/growing/99")


def test_a_start_that_cannot_fit_is_bad_input(month, lab):
    with pytest.raises(InputError, match="takes images"):
        resolve_init(lab.config("other", {"model.init": "models:/growing/2", "data.kind": "signal"}))
    with pytest.raises(InputError, match="does not fit this run's encoder"):
        lab.train("other", {"model.init": "models:/growing/2", "model.objective": "spectral"})
