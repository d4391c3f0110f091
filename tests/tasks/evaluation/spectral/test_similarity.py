import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats

from jepaflow.models.statistics.moments import Moments
from jepaflow.tasks.evaluation.spectral.measures import MAX_SITES_IN_TABLE, SiteAlignment, cka, cka_sums


def aligned(sites):
    alignment = SiteAlignment()
    for name, rows in sites.items():
        alignment.add(name, Moments.of(torch.tensor(rows)))
    return alignment


def test_cka_from_uneven_chunks_equals_the_alignment_of_the_centred_gram_matrices(rng):
    a = rng.normal(size=(90, 7)) + np.arange(90)[:, None] / 30
    b = np.tanh(a @ rng.normal(size=(7, 4)))
    first, second = ((side - side.mean(0)) @ (side - side.mean(0)).T for side in (a, b))
    expected = (first * second).sum() / np.linalg.norm(first) / np.linalg.norm(second)
    chunks = map(cka_sums, np.split(a, [1, 1, 60]), np.split(b, [1, 1, 60]))
    assert cka(chunks) == pytest.approx(expected, abs=1e-10)


def test_cka_ignores_rotation_scale_and_offset(rng):
    a = rng.normal(size=(50, 6))
    assert cka([cka_sums(a, 3 * a @ stats.ortho_group.rvs(6, random_state=0) + 5)]) == pytest.approx(1)


def test_cka_is_nan_where_it_has_no_meaning(rng):
    a = rng.normal(size=(9, 2))
    assert all(map(math.isnan, [cka([]), cka([cka_sums(a, np.ones((9, 3)))]), cka([cka_sums(a, a * np.nan)])]))


def test_sites_align_when_they_vary_along_the_same_directions(rng):
    rows = rng.normal(size=(40, 4))
    left, right = rows * [1, 1, 0, 0], rows * [0, 0, 1, 1]
    table = aligned({"left": left, "alike": 2 * left + 1, "right": right, "empty": rows[:0]}).table()
    assert table["left"] == pytest.approx({"left": 1, "alike": 1, "right": 0})


def test_the_mean_covers_the_sites_that_the_table_has_no_room_for(rng):
    sites = {str(site): rng.normal(size=(5 + site, 3)) for site in range(MAX_SITES_IN_TABLE + 3)}
    units = [np.cov(rows.T) / np.linalg.norm(np.cov(rows.T)) for rows in sites.values()]
    alignment = aligned(sites)
    assert len(alignment.table()) == MAX_SITES_IN_TABLE
    assert alignment.mean() == pytest.approx(np.mean([(a * b).sum() for a, b in itertools.combinations(units, 2)]))
