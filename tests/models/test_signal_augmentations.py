import math

import pytest
import torch

from jepaflow.configs.model import ViewsConfig
from jepaflow.models.augmentations import draw_speeds, retime, signal_view

RATE = 100
ONE = torch.ones(())


def seeded():
    return torch.Generator().manual_seed(0)


def beats(count):
    """1.5 Hz with a crest at both ends, so that a mirror continues it."""
    return torch.cos(2 * math.pi * 1.5 * torch.arange(8 * RATE + 1) / RATE).expand(count, 2, -1)


def peak_hertz(signals):
    return torch.fft.rfft(signals, 100 * RATE).abs().argmax(-1) / 100


def test_retiming_by_hand():
    ramp = torch.arange(5.0).view(1, 1, 5)
    assert retime(ramp, ONE, ONE).flatten().tolist() == [1, 2, 3, 4, 3]
    assert retime(ramp, ONE / 2, 0 * ONE).flatten().tolist() == [1, 1.5, 2, 2.5, 3]


def test_both_signals_of_a_window_take_its_speed():
    config = ViewsConfig(stretch=0.4, echo=0)
    speed = draw_speeds(200, config, seeded())
    assert (speed.log().min().item(), speed.log().max().item()) == pytest.approx((-0.4, 0.4), abs=0.02)
    view = signal_view(beats(200), speed, config, RATE, seeded(), aligned=False)
    torch.testing.assert_close(peak_hertz(view), (1.5 * speed).expand(-1, 2), atol=0.02, rtol=0)


def test_an_echo_changes_the_wave_but_not_its_rate_or_power():
    signals = beats(20)
    view = signal_view(signals, ONE, ViewsConfig(echo=0.8), RATE, seeded(), aligned=True)
    assert not torch.allclose(view[:, 0], view[:, 1], atol=0.1)
    torch.testing.assert_close(peak_hertz(view), peak_hertz(signals), atol=0.02, rtol=0)
    torch.testing.assert_close(view.norm(dim=-1), signals.norm(dim=-1), rtol=1e-3, atol=0)


@pytest.mark.parametrize("aligned", [True, False])
def test_the_signals_shift_together_only_when_aligned(aligned):
    view = signal_view(beats(4), ONE, ViewsConfig(echo=0, shift=0.1), RATE, seeded(), aligned=aligned)
    assert not torch.allclose(view, beats(4), atol=0.1)
    assert torch.equal(view[:, 0], view[:, 1]) == aligned


def test_with_everything_off_a_view_is_its_window():
    config = ViewsConfig(stretch=0, echo=0)
    view = signal_view(beats(2), draw_speeds(2, config, seeded()), config, RATE, seeded(), aligned=False)
    torch.testing.assert_close(view, beats(2), atol=1e-4, rtol=0)
