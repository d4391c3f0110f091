import math
import time

import pytest

from jepaflow.configs.loading import WORKLOADS, load_workload
from jepaflow.configs.model import ON_FROZEN
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.training import SMALL_WORKLOADS
from jepaflow.models.objectives.registry import OBJECTIVES
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.experiments.trial import Trial, run_trial
from jepaflow.tasks.experiments.workloads.workload import Workload
from jepaflow.tasks.federation.planning import plan_run

QUICK = {"data": {"source": "digits", "image_size": 8, "holdout": 0.4}, "train.steps": 60, "workload.evaluations": 3}
NETWORK = """
from torch import nn

def build_network(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(shape[0] * shape[1] * shape[2], classes))
"""


@pytest.fixture
def prepared(tmp_path_factory):
    def config_and_data(name="mnist", **changes):
        config = load_workload(name, QUICK | changes)
        return config, prepare_data(config, tmp_path_factory.getbasetemp() / "cache")

    return config_and_data


def test_every_objective_that_needs_no_frozen_model_is_a_workload_with_a_target():
    configs = [load_workload(name) for name in WORKLOADS]
    assert {config.model.objective for config in configs if not config.workload.network} == OBJECTIVES.keys() - {
        *ON_FROZEN
    }
    assert [config.name for config in configs if config.workload.target is not None] == [
        name for name in WORKLOADS if name not in SMALL_WORKLOADS
    ]


def test_a_classifier_learns_the_digits_and_meets_its_target_at_an_evaluation(prepared):
    trial = run_trial(*prepared(**{"workload.target": 0.8, "train.lr": 0.01}))
    assert [each.step for each in trial.evaluations] == [0, 20, 40, 60]
    assert trial.evaluations[0].metrics[trial.score] < 0.3 < 0.9 < trial.final.metrics["test/accuracy"]
    assert (trial.steps_to_target, trial.seconds_to_target) == (20, trial.evaluations[1].seconds)
    assert trial.model_copy(update={"target": 1.1}).seconds_to_target == math.inf


def test_evaluation_changes_no_weight_and_is_off_the_clock(prepared, monkeypatch):
    often = run_trial(*prepared(**{"workload.evaluations": 6, "workload.dropout": 0.3}))
    now, evaluate = [0.0], Workload.evaluate

    def taking_a_day(self, objective):
        now[0] += 86_400
        return evaluate(self, objective)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(Workload, "evaluate", taking_a_day)
    once = run_trial(*prepared(**{"workload.evaluations": 1, "workload.dropout": 0.3}))
    assert (once.final.metrics, once.final.seconds) == (often.final.metrics, 0)


def test_a_diverged_trial_is_a_result(prepared):
    trial = run_trial(
        *prepared(**{"train": {"optimizer": "nesterov", "lr": 1e9, "clip": None}, "workload.target": 0.5})
    )
    assert (trial.status, trial.steps_to_target) == ("diverged", math.inf)
    assert not Trial.model_validate_json(trial.model_dump_json()).final.finite


def test_a_trial_ends_when_its_time_is_up(prepared):
    assert run_trial(*prepared(**{"workload.seconds": 1e-9})).final.step == 1


def test_a_jepa_is_scored_by_a_probe_on_samples_that_it_never_saw(prepared):
    workload = Workload.of(*prepared("lejepa", **{"federation.sites": 3}))
    reseeded = Workload.of(*prepared("lejepa", seed=1))
    train, validation, test, again = (
        set(split.pool.column(lambda samples: samples.ids))
        for split in (workload.splits.train, workload.splits.validation, workload.splits.test, reseeded.splits.test)
    )
    assert len(train) + len(validation) + len(test) == len(train | validation | test) == 1797
    assert test == again

    objective = workload.untrained(0)
    metrics = workload.evaluate(objective)
    assert (workload.score, metrics.keys()) == ("validation/probe_accuracy", workload.metrics)
    next(objective.parameters()).data.zero_()
    assert workload.evaluate(objective)[workload.score] < 0.2 < 0.6 < metrics[workload.score]


def test_a_user_s_network_is_a_workload(prepared, tmp_path):
    (tmp_path / "linear.py").write_text(NETWORK)
    (tmp_path / "own.yaml").write_text("extends: mnist\nworkload: {network: linear.py, target: 0.7}")
    for file in ("own.yaml", "linear.py"):
        assert run_trial(*prepared(str(tmp_path / file), **{"train.lr": 0.03})).final.metrics["test/accuracy"] > 0.85
    (tmp_path / "wrong.py").write_text(NETWORK.replace("classes))", "3))"))
    with pytest.raises(InputError, match=r"wrong.py gave \[2, 3\] for 2 samples of 10 classes"):
        run_trial(*prepared(str(tmp_path / "wrong.py")))


def test_what_cannot_be_scored_or_registered_is_refused(prepared):
    with pytest.raises(InputError, match="scored by a probe"):
        run_trial(*prepared("lejepa", **{"data.labels": "none"}))
    with pytest.raises(InputError, match="no classes"):
        run_trial(*prepared(**{"data.labels": "none"}))
    with pytest.raises(InputError, match="jepaflow sweep"):
        plan_run(*prepared())
