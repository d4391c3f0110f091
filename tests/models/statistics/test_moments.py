import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.models.statistics.moments import BAND, Moments, outer_products


def rows_of(count, seed=0):
    return torch.randn(count, 5, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6).filter(any), st.integers(0, 99))
def test_uneven_and_empty_parts_merge_to_the_pooled_moments(sizes, seed):
    rows = rows_of(sum(sizes), seed) + torch.arange(sum(sizes))[:, None]
    merged = sum((Moments.of(part) for part in rows.split(sizes)), Moments.empty(5))
    assert merged.count == len(rows)
    np.testing.assert_allclose(merged.mean, rows.mean(0), atol=1e-12)
    np.testing.assert_allclose(merged.covariance(), np.cov(rows.numpy().T, bias=True), atol=1e-10)


@given(st.integers(0, 19))
def test_subtracting_a_part_leaves_the_moments_of_the_rest(cut):
    rows = rows_of(20)
    left, rest = Moments.of(rows) - Moments.of(rows[:cut]), Moments.of(rows[cut:])
    assert left.count == rest.count
    torch.testing.assert_close((left.mean, left.scatter), (rest.mean, rest.scatter), atol=1e-10, rtol=0)


@pytest.mark.parametrize("width", [BAND - 1, BAND, 2 * BAND + 1])
def test_the_banded_product_is_the_plain_one(width):
    rows = torch.randn(7, width, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    torch.testing.assert_close(outer_products(rows), rows.T @ rows)


def test_a_huge_mean_does_not_swamp_the_covariance():
    rows = rows_of(1000)
    merged = Moments.of(rows[:300] + 1e8) + Moments.of(rows[300:] + 1e8)
    torch.testing.assert_close(merged.covariance(), rows.T.cov(correction=0), atol=1e-7, rtol=0)


def test_moments_travel_as_a_triangle_and_come_back_whole():
    moments = Moments.of(rows_of(9))
    tensors = moments.tensors("m")
    back = Moments.from_tensors(tensors, "m")
    assert tensors["m.scatter"].shape == (15,) and back.count == 9
    torch.testing.assert_close((back.mean, back.scatter), (moments.mean, moments.scatter), atol=1e-14, rtol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_one_bad_value_is_still_known_after_merging(bad):
    rows = rows_of(4)
    assert Moments.of(rows).is_finite()
    rows[2, 3] = bad
    assert not (Moments.of(rows_of(5)) + Moments.of(rows)).is_finite()
