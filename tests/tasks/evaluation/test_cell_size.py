import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.tasks.evaluation.cell_size import in_large_cell, whole_cells

counts = st.integers(0, 60)


@given(counts, counts, counts, st.integers(1, 12))
def test_two_takes_never_differ_by_a_few(one, other, available, fewest):
    takes = [0, *(whole_cells(wanted, available, fewest) for wanted in (one, other, available))]
    assert takes[-1] == (available if available >= fewest else 0) and max(takes) <= available
    assert not any(0 < abs(a - b) < fewest for a in takes for b in takes)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 1)), max_size=60), st.integers(1, 8))
def test_neither_those_summed_nor_those_left_out_are_few(traits, fewest):
    traits = np.array(traits).reshape(-1, 2)
    kept = in_large_cell(traits, fewest)
    assert all((traits[kept] == each).all(1).sum() >= fewest for each in traits[kept])
    assert not kept.any() or not 0 < (~kept).sum() < fewest


def test_one_odd_sample_costs_the_smallest_class_and_no_more():
    traits = np.repeat([0, 1, 2], [5, 3, 1])[:, None]
    assert in_large_cell(traits, 3).tolist() == [True] * 5 + [False] * 4
