import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.search_space import parse_grid
from jepaflow.configs.support.errors import InputError

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
TEXT = st.text(st.characters(codec="ascii"), max_size=6)


def test_values_are_yaml_and_may_hold_commas():
    axes = ["train.lr=1e-3, 3e-3,", "views.crop=[0.2,1],[0.5,1]", "train.clip=null,1", "data.source=a b/c,'x,y'"]
    assert parse_grid(axes) == {
        "train.lr": [1e-3, 3e-3],
        "views.crop": [[0.2, 1], [0.5, 1]],
        "train.clip": [None, 1],
        "data.source": ["a b/c", "x,y"],
    }


@given(st.lists(SCALARS | TEXT | st.lists(SCALARS, max_size=3), min_size=1, max_size=4))
def test_any_json_values_come_back(values):
    assert parse_grid([f"key={','.join(map(json.dumps, values))}"]) == {"key": values}


@pytest.mark.parametrize("axes", [["train.lr"], ["train.lr="], ["=1,2"], ["a=[1"], ["a=1,,2"], ["a=1", "a=2"]])
def test_a_malformed_axis_is_named(axes):
    with pytest.raises(InputError, match="--grid"):
        parse_grid(axes)
