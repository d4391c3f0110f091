import collections
import copy
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from jepaflow.tasks.experiments.algoperf.state import capture, restore
from jepaflow.tasks.experiments.algoperf.submission import Unstorable

MODEL = nn.Linear(2, 3)
PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8)
TREES = st.recursive(
    PLAIN | st.sampled_from(["tensor", "again", "id"]),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.tuples(inner, inner)
        | st.dictionaries(PLAIN | st.tuples(PLAIN), inner, max_size=4)
        | st.sets(PLAIN, max_size=3)
    ),
    max_leaves=12,
)


@given(TREES, TREES)
def test_plain_state_comes_back_whatever_it_is_loaded_into(state, fresh):
    assert restore(fresh, capture(state, MODEL, {}), MODEL, {}) == state


def test_what_referred_to_the_model_refers_to_the_new_one_and_does_not_overwrite_it():
    def state_of(model):
        return {"by_weight": {model.weight: 1}, "by_id": {id(model.bias): 2}, "row": model.weight.data[1]}

    new = nn.Linear(2, 3)
    weights = copy.deepcopy(new.state_dict())
    found = restore(state_of(new), capture(state_of(MODEL), MODEL, {}), new, {})
    assert (found["by_weight"][new.weight], found["by_id"][id(new.bias)]) == (1, 2)
    assert found["row"].data_ptr() == new.weight[1].data_ptr()
    torch.testing.assert_close(new.state_dict(), weights, atol=0, rtol=0)


def test_objects_generators_and_shared_memory_go_on_where_they_were():
    def fresh():
        buffer = torch.zeros(4)
        return {
            "buffer": buffer,
            "half": buffer[:2],
            "recent": collections.deque(maxlen=2),
            "point": collections.namedtuple("Point", "x")(0),
            "average": nn.Linear(2, 3),
            "generators": (torch.Generator(), np.random.default_rng(), np.random.RandomState(), random.Random()),
        }

    def draws(state):
        of_torch, *others = state["generators"]
        return [torch.rand(1, generator=of_torch).item(), *(each.random() for each in others)]

    state = fresh()
    state["recent"].extend([np.float32(1), np.arange(2), torch.ones(1, 2, 2, 2).to(memory_format=torch.channels_last)])
    state["point"], state["alias"] = state["point"]._replace(x=3), state["recent"]
    draws(state)
    found = restore(fresh(), capture(state, MODEL, {}), MODEL, {})
    found["buffer"] += 1
    assert (found["half"].tolist(), found["point"].x, found["recent"].maxlen) == ([1, 1], 3, 2)
    assert found["alias"] is found["recent"]
    assert (found["recent"][0].tolist(), found["recent"][1].stride()) == ([0, 1], state["recent"][1].stride())
    assert torch.equal(found["average"].weight, state["average"].weight)
    assert draws(found) == draws(state)


def test_what_cannot_be_made_again_is_refused():
    with pytest.raises(Unstorable, match="iterator"):
        capture({"rates": iter([1, 2])}, MODEL, {})
    with pytest.raises(Unstorable, match="gains a Linear"):
        restore({}, capture({"average": nn.Linear(2, 3)}, MODEL, {}), MODEL, {})
