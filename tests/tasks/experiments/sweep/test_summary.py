"""Ranking, on results small enough to check by hand."""

import json
import math
from pathlib import Path

import pytest

from jepaflow.configs.loading import load_config
from jepaflow.tasks.experiments.sweep.plan import cached_result
from jepaflow.tasks.experiments.sweep.summary import conclude, leaderboard_row, ranked
from jepaflow.tasks.experiments.trial import Evaluation, Trial, TrialResult

SCORE = "validation/probe_accuracy"
FAILED = TrialResult(started=0, ended=1, error="it broke")


def result(*scores, test=0.5, higher_is_better=True):
    """Evaluated every 10 steps and 2 seconds, with a target of 0.8."""
    evaluations = [
        Evaluation(step=10 * n, seconds=2 * n, cpu_seconds=n, metrics={SCORE: score, "test/probe_accuracy": test})
        for n, score in enumerate(scores)
    ]
    status = "finished" if math.isfinite(scores[-1]) else "diverged"
    trial = Trial(status=status, score=SCORE, higher_is_better=higher_is_better, target=0.8, evaluations=evaluations)
    return TrialResult(started=0, ended=1, trial=trial)


def test_time_to_the_target_is_a_median_in_which_a_miss_is_infinite():
    early, late, never = result(0.1, 0.9, 0.9), result(0.1, 0.5, 0.8), result(0.1, 0.5, 0.7)
    most = leaderboard_row(0, {}, [early, late, never])
    assert (most.reached, most.steps_to_target, most.seconds_to_target, most.cpu_seconds_to_target) == (2, 20, 4, 2)
    assert (most.validation.mean, most.validation.deviation) == pytest.approx((0.8, 0.1))
    assert leaderboard_row(0, {}, [early, never, FAILED]).seconds_to_target == math.inf


@pytest.mark.parametrize(("higher_is_better", "order"), [(True, [1, 0, 3, 2]), (False, [0, 1, 3, 2])])
def test_validation_alone_ranks_and_an_unfinished_seed_comes_last(higher_is_better, order):
    points = [
        [result(0.6, test=0.99)] * 2,
        [result(0.7, test=0.01)] * 2,
        [result(0.1, math.nan)] * 2,
        [result(0.99 if higher_is_better else 0.01), result(0.1, math.nan)],
    ]
    leaderboard = [leaderboard_row(place, {}, results) for place, results in enumerate(points)]
    assert [each.point for each in ranked(leaderboard, higher_is_better)] == order


def test_the_folder_gets_the_best_config_the_curves_and_strict_json(planned):
    plan = planned("views.crop=[0.2,1],[0.5,1],[0.9,1]", set={"workload.target": 0.8})
    plan.folder.mkdir()
    outcomes = [result(0.1, math.nan), result(0.1, 0.9), FAILED]
    summary = conclude(plan, {trial.key: each for trial, each in zip(plan.trials, outcomes, strict=True)}, "id", {})
    assert summary.status == "failed"
    assert load_config(summary.best_config) == load_config(plan.base, {"views.crop": [0.5, 1]})
    assert summary.table()[1] == [
        ["[0.5, 1]", "0.9000", "2.0", "1/1", "10", "2.0"],
        ["[0.2, 1]", "1 diverged", "", "0/1", "∞", "∞"],
        ["[0.9, 1]", "1 failed", "", "0/1", "", ""],
    ]
    assert Path(summary.curves).read_bytes().startswith(b"\x89PNG")
    stored = json.loads((plan.folder / "summary.json").read_text(), parse_constant=pytest.fail)
    assert [each["seconds_to_target"] for each in stored["standings"]] == [2, None, None]


def test_a_cached_result_survives_the_disk_and_a_damaged_one_is_run_again(planned):
    [trial] = planned().trials
    trial.path.parent.mkdir()
    trial.path.write_text(result(0.1, math.nan).model_dump_json())
    assert math.isnan(cached_result(trial).trial.final.metrics[SCORE])
    trial.path.write_text(trial.path.read_text()[:40])
    assert cached_result(trial) is None
