import pytest
import torch

from jepaflow.models.statistics.moments import Moments
from jepaflow.models.statistics.spectrum import principal_axes, ridge_whitening

ROWS = torch.randn(200, 6, generator=torch.Generator().manual_seed(0)).cumsum(1)
AWKWARD = {
    "dead": (ROWS * torch.tensor([1, 0, 1, 0, 1, 1]), 4),
    "duplicate": (ROWS[:, [0, 0, 1, 1, 2, 2]], 3),
    "fewer samples than features": (ROWS[:3], 2),
    "constant": (torch.ones(9, 6), 0),
    "no samples": (ROWS[:0], 0),
}


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_whitened_features_have_the_identity_for_a_covariance_in_any_units(scale):
    covariance = Moments.of(ROWS * scale).covariance()
    whitening = ridge_whitening(covariance, 1e-8)
    torch.testing.assert_close(whitening.T @ covariance @ whitening, torch.eye(6).double(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("case", AWKWARD)
def test_directions_without_variance_stay_finite_and_silent(case):
    rows, rank = AWKWARD[case]
    covariance = Moments.of(rows).covariance()
    whitening = ridge_whitening(covariance, 1e-6)
    assert whitening.isfinite().all()
    assert (whitening.T @ covariance @ whitening).trace() == pytest.approx(rank, abs=1e-3)
    assert len(principal_axes(covariance)[0]) == rank
