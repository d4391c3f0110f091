import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.search_space import parse_search_space, point_overrides, read_search_space
from jepaflow.configs.support.errors import InputError

SPACE = {
    "learning_rate": {"min": 1e-4, "max": 1e-2, "scaling": "log"},
    "beta2": {"feasible_points": [0.999]},
    "warmup_factor": {"feasible_points": [0.02, 0.05, 0.1]},
}
numbers = st.floats(1e-12, 1e12)
anything = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["log", "linear", ""]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["min", "max", "scaling", "feasible_points", "lr"]), inner)
    ),
    max_leaves=8,
)


@given(numbers, numbers, st.sampled_from(["log", "linear"]), st.integers(1, 20))
def test_points_stay_in_range_and_more_of_them_keep_the_earlier_ones(one, other, scaling, count):
    low, high = sorted((one, other))
    space = parse_search_space(SPACE | {"x": {"min": low, "max": high, "scaling": scaling}}, "space")
    points = space.points(count)
    assert len(points) == count and all(low <= point["x"] <= high for point in points)
    assert space.points(count + 3)[:count] == points


@given(anything)
def test_anything_is_a_search_space_or_one_clear_error(tree):
    try:
        assert parse_search_space(tree, "space.json").points(2)
    except InputError as error:
        assert str(error).startswith("space.json")


def test_points_cover_each_axis_evenly():
    points = parse_search_space(SPACE, "space").points(24)
    eighths = [int((math.log10(point["learning_rate"]) + 4) * 4) for point in points]
    assert sorted(eighths) == sorted([*range(8)] * 3)
    assert sorted(point["warmup_factor"] for point in points) == sorted([0.02, 0.05, 0.1] * 8)
    assert {point["beta2"] for point in points} == {0.999}


def test_listed_points_are_taken_in_order():
    listed = [{"lr": 0.1, "nesterov": True}, {"nesterov": False, "lr": 0.2}]
    space = parse_search_space(listed, "space")
    assert (space.points(1), space.points(5)) == (listed[:1], listed)


@pytest.mark.parametrize(
    ("indent", "encoding"), [(None, "utf-8"), ("\t", "utf-8"), (2, "utf-8-sig"), ("\t", "utf-16")], ids=str
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, indent, encoding):
    path = tmp_path / "space.json"
    path.write_text(json.dumps(SPACE, indent=indent).replace("0.0001", "1e-4"), encoding, newline="\r\n")
    assert read_search_space(path) == parse_search_space(SPACE, "space")


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({}, "maps names to ranges"),
        ({"lr": 0.1}, "lr: must be a range"),
        ({"lr": {"min": 0, "max": 1, "scaling": "log"}}, "cannot reach 0"),
        ({"lr": {"min": 2, "max": 1, "scaling": "log"}}, "Swap"),
        ({"lr": {"min": "1e-3", "max": 1, "scaling": "log"}}, "without quotes"),
        ({"lr": {"min": 1, "max": 2, "scale": "log"}}, "Did you mean 'scaling'"),
        ({"lr": {"feasible_points": []}}, "one value or more"),
        ([{"a": 1}, {"a": 1, "b": 2}], "point 2: differs from the first in 'b'"),
    ],
)
def test_a_wrong_space_names_the_key_and_the_fix(tree, message):
    with pytest.raises(InputError, match=message):
        parse_search_space(tree, "space.json")


def test_a_point_sets_config_keys_for_a_built_in_optimizer_and_goes_whole_to_a_submission():
    point = {"learning_rate": 0.1, "one_minus_beta1": 0.25, "model.width": 8}
    assert point_overrides(point, "adamw") == {"train.lr": 0.1, "train.momentum": 0.75, "model.width": 8}
    assert point_overrides(point, "mine.py") == {
        "train.hyperparameters.learning_rate": 0.1,
        "train.hyperparameters.one_minus_beta1": 0.25,
        "model.width": 8,
    }
    with pytest.raises(InputError, match="Did you mean 'learning_rate'"):
        point_overrides({"learning_rat": 0.1}, "adamw")
    with pytest.raises(InputError, match=r"both set train\.lr"):
        point_overrides({"learning_rate": 0.1, "train.lr": 0.2}, "adamw")
