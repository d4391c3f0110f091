import contextlib

import numpy as np
import pytest
import torch

from jepaflow.configs.loading import load_config
from jepaflow.configs.model import ViewsConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.models.augmentations import kept_sensors, sensor_view
from jepaflow.models.batch import Batch
from jepaflow.models.encoders.spectrum import HERTZ, SpectrumNet
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.registry import build_objective
from jepaflow.models.objectives.sensor_lejepa import nearby_rows

CHANNELS = ("ppg/1", "ppg/2", "acc/x", "acc/y", "abp")
SPEC = InputSpec(kind="signal", channels=CHANNELS, size=(200,), mean=(0,) * 5, std=(1,) * 5, rate=50)
STILL = {"stretch": 0, "shift": 0, "echo": 0, "noise": 0}


def seeded():
    return torch.Generator().manual_seed(0)


def windows(count=8):
    return torch.randn(count, *SPEC.shape, generator=seeded())


def batch_of(x):
    return Batch({"x": x}, torch.arange(len(x)), torch.arange(len(x)))


@pytest.fixture
def objective():
    return build_objective(load_config("signals", {"model.width": 16, "model.depth": 3}), SPEC)


def test_a_groups_features_are_its_own_and_zero_where_it_is_absent(objective):
    embedders, x = objective.eval().embedders(), windows()
    assert list(embedders) == ["all", "ppg", "acc", "abp"]
    x[:, 2:4] = 0
    own = embedders["ppg"].features - 16
    ppg, acc, abp, joint, _ = embedders["all"](x)[0].split([own, own, own, 16, 16], 1)
    alone = embedders["ppg"](x[:, :2])[0], embedders["abp"](x[:, 4:])[0]
    torch.testing.assert_close((ppg, abp), (alone[0][:, :own], alone[1][:, :own]))
    assert not acc.any() and joint.any()
    x[:, :2] = 0
    torch.testing.assert_close(embedders["all"](x)[0][:, -16:], alone[1][:, own:])


@pytest.mark.parametrize(("rate", "seconds"), [(50, 8), (125, 8), (250, 30), (20, 2)])
def test_the_spectrum_has_a_waves_amplitude_at_its_frequency(rate, seconds):
    spec = SPEC.model_copy(update={"rate": rate, "size": (rate * seconds,)})
    x = torch.zeros(1, *spec.shape)
    x[0, :2] = 0.7 * torch.sin(2 * torch.pi * 1.5 * torch.arange(rate * seconds) / rate)
    ppg, *absent = SpectrumNet(load_config("signals").model, spec).amplitudes(x)[0, :3]
    assert HERTZ[ppg.argmax()] == 1.5 and ppg.max() == pytest.approx(0.7, rel=0.02)
    assert not torch.stack(absent).any()


def test_a_site_without_a_group_leaves_its_weights_and_statistics_alone(objective):
    x, before = windows(), objective.weights()
    x[:, 4], x[:3, 2:4] = 0, 0
    assert objective.backward(batch_of(x), seeded(), contextlib.nullcontext).loss.isfinite()
    changed = {name for name, tensor in objective.weights().items() if not torch.equal(tensor, before[name])}
    changed |= {name for name, tensor in objective.named_parameters() if tensor.grad is not None}
    parts = ("backbone.encoder.own", "backbone.encoder.to_joint", "projectors")
    touched = [any(name.startswith(f"{part}.{group}.") for name in changed) for group in range(3) for part in parts]
    assert touched == [True] * 6 + [False] * 3


def test_views_never_make_up_an_absent_channel_nor_drop_a_whole_group(objective):
    x = windows(64)
    x[:, [1, 4]] = 0
    present = objective.views(batch_of(x), seeded()).ne(0).any(-1)
    assert present[..., 0].all() and not present[..., [1, 4]].any()
    assert set(present[..., 2:4].sum(-1).flatten().tolist()) == {1, 2}
    assert kept_sensors(torch.ones(99, 2, dtype=torch.bool), ViewsConfig(sensor_dropout=0.9), seeded()).any(1).all()


def test_motion_reaches_the_pulse_and_the_accelerometer_of_the_same_windows():
    wave = torch.sin(2 * torch.pi * torch.arange(200) / 200 * torch.arange(20, 84)[:, None])
    x = torch.cat([wave[:1, None].expand(63, 2, -1), wave[1:, None].expand(-1, 2, -1), torch.zeros(63, 1, 200)], 1)
    view = sensor_view(x, torch.ones(()), ViewsConfig(**STILL, motion=2), SPEC, seeded())
    added = torch.fft.rfft(view).abs() * (torch.fft.rfft(x).abs() < 1)
    moved = added[:, 2].amax(1) > 1
    assert 15 < moved.sum() < 48
    assert torch.equal(added[moved, 0].argmax(1), added[moved, 2].argmax(1))


def test_a_partner_is_a_nearby_window_of_the_same_record(objective):
    class Source:
        start_seconds, groups = np.array([0.0, 4, 8, 12, 40, 0, 4, 8]), np.array([1, 1, 1, 1, 1, 1, 1, 2])

        def batch(self, rows):
            return batch_of(torch.from_numpy(rows))

    first, last = nearby_rows(Source.start_seconds, Source.groups, 8)
    assert (first.tolist(), last.tolist()) == ([0, 0, 0, 1, 4, 5, 5, 7], [3, 4, 4, 4, 5, 7, 7, 8])
    assert set(objective.training_batches(Source())(np.full(50, 3)).tensors["partner"].tolist()) == {1, 2, 3}


def test_the_objectives_of_ecg_and_ppg_send_other_channels_to_this_one():
    with pytest.raises(InputError, match="preset `signals`"):
        build_objective(load_config("ecg-ppg"), SPEC)
