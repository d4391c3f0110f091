import math

import pytest
import torch

from jepaflow.models.statistics.spectrum import effective_rank, participation_ratio, power_law_slope, rankme


@pytest.mark.parametrize("measure", [effective_rank, participation_ratio])
def test_equal_values_count_as_their_number_and_zeros_as_none(measure):
    assert measure(torch.tensor([2.0, 2, 2, 0])) == pytest.approx(3)
    assert measure(torch.zeros(4)) == 0


def test_unequal_values_give_what_the_formulas_do_by_hand():
    values = torch.tensor([2.0, 1, 1])
    assert effective_rank(values) == pytest.approx(2**1.5)
    assert participation_ratio(values) == pytest.approx(16 / 6)


@pytest.mark.parametrize("alpha", [0, 0.5, 2])
def test_a_power_law_gives_its_exponent(alpha):
    assert power_law_slope(7 * torch.arange(1.0, 60) ** -alpha) == pytest.approx(alpha, abs=1e-6)


def test_one_eigenvalue_has_no_slope():
    assert math.isnan(power_law_slope(torch.ones(1)))


def test_rankme_is_centred():
    square = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    assert rankme(square + 100) == pytest.approx(2)
