import pytest
import torch

from jepaflow.models.diffusion import alpha_bars, diffuse
from jepaflow.models.embedder import Normalise
from jepaflow.models.inputs import InputSpec

# DDIMScheduler(beta_schedule=...).alphas_cumprod in diffusers 0.43.0, which computes in float32.
DIFFUSERS = {
    "linear": {0: 0.9999, 100: 0.8951414, 500: 0.07779665, 900: 0.0002702445, 999: 4.03583e-05},
    "cosine": {0: 0.9999587, 100: 0.9715756, 500: 0.492285, 900: 0.02361611, 999: 2.428735e-09},
}


@pytest.mark.parametrize("schedule", DIFFUSERS)
def test_the_schedule_agrees_with_diffusers(schedule):
    assert {t: alpha_bars(schedule)[t] for t in DIFFUSERS[schedule]} == pytest.approx(DIFFUSERS[schedule], rel=2e-5)


def test_noise_is_added_in_each_channels_own_units():
    normalise = Normalise(InputSpec(kind="signal", channels=("a", "b"), size=(1,), mean=(10, 0), std=(2, 5)))
    noisy = diffuse(torch.tensor([[[12.0], [5]]]), torch.tensor([[[1.0], [-1]]]), 0.36, normalise)
    assert noisy.flatten().tolist() == pytest.approx([10 + 2 * (0.6 + 0.8), 5 * (0.6 - 0.8)])
