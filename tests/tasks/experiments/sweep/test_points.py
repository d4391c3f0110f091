import json

import pytest

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.experiments.sweep.points import needs_rounds, sweep_points, varied

CENTRAL = {"data": {"source": "digits"}}


def points(*grid, space=None, trials=None, seeds=1, base=CENTRAL):
    return sweep_points(load_config(base), grid, space, trials, seeds)


@pytest.fixture
def space(tmp_path):
    body = {"learning_rate": {"min": 1e-4, "max": 1e-2, "scaling": "log"}, "beta2": {"feasible_points": [0.95]}}
    (tmp_path / "space.json").write_text(json.dumps(body))
    return str(tmp_path / "space.json")


def test_a_grid_is_crossed_with_the_search_space_whose_names_follow_the_optimizer(space):
    found = points("train.optimizer=muon,mine.py", space=space, trials=3)
    rates = [point.settings["learning_rate"] for point in found]
    assert rates[:3] == rates[3:] == [point.config.train.lr for point in found[:3]]
    assert [point.config.train.hyperparameters for point in found[3:]] == [
        {"learning_rate": rate, "beta2": 0.95} for rate in rates[:3]
    ]
    assert varied(found) == ["train.optimizer", "learning_rate"]


def test_equal_configs_count_once_and_no_grid_is_the_config_itself():
    assert [point.config.train.lr for point in points("train.lr=1e-3,0.001,2e-3")] == [1e-3, 2e-3]
    assert [point.config for point in points()] == [load_config(CENTRAL)]


@pytest.mark.parametrize(
    ("grid", "expected"),
    [
        ("train.lr=1,2", False),
        ("federation.sites=1,2", True),
        ("federation.rounds=2,4", True),
        ("sharding.shards=2,4", True),
        ("train.ranks=1,2", True),
        ("inject=[],[{fault: nan}]", True),
    ],
)
def test_a_key_that_only_rounds_heed_gives_every_trial_rounds(grid, expected):
    assert needs_rounds(points(grid)) == expected


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        (["train.lrr=1,2"], {}, "Did you mean"),
        (["train.lr=1,-1"], {}, "train.lr"),
        (["train.optimizer=mine.py", "train.lr=1,2"], {}, "train.hyperparameters"),
        (["seed=1,2"], {}, "--seeds"),
        (["tracking.run_name=a,b"], {}, "changes no trial"),
        (["inject=[{fault: crash}]"], {}, "whole trial"),
        ([], {"seeds": 0}, "out of range"),
        ([], {"trials": 3}, "--search-space"),
        ([], {"base": {}}, "--data"),
        ([], {"base": {"runner": "ray", "federation": {"sites": {"a": {"source": "a", "node": "a"}}}}}, "keep theirs"),
        ([f"train.{key}={','.join(map(str, range(2, 1002)))}" for key in ("lr", "steps", "clip")], {}, "1,000,000,000"),
    ],
)
def test_a_request_that_cannot_work_is_refused_with_its_reason(grid, options, message):
    with pytest.raises(InputError, match=message):
        points(*grid, **options)


def test_a_key_cannot_be_in_both_the_grid_and_the_search_space(space):
    with pytest.raises(InputError, match="sets it too"):
        points("train.lr=1,2", space=space)
