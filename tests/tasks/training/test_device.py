import operator
from dataclasses import replace

import pytest
import torch

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.experiments.algoperf.planning import Noise
from jepaflow.tasks.registry.initial_weights import resolve_init
from jepaflow.tasks.run.environment import sites_at_once
from jepaflow.tasks.training import device
from jepaflow.tasks.training.assembly import Seeds, assemble
from jepaflow.tasks.training.environment import current_environment
from jepaflow.tasks.training.optimizers.base import OPTIMIZERS
from jepaflow.tasks.training.recorded import train_recorded

SPEC = InputSpec(kind="image", channels=("grey",), size=(16, 16), mean=(0.5,), std=(0.3,), bounds=(0, 1))
TINY = {"model": {"width": 8, "depth": 2, "projector": [8, 8]}, "train.batch_size": 8}


def second_round(optimizer, steps, on_batch=lambda step, batch: batch, name="lejepa"):
    """After a first one, whose state it loads."""
    config = load_config(
        "digits", TINY | {"train.optimizer": optimizer, "model.objective": name, "spectral.outputs": 4}
    )
    samples, state = Noise(SPEC, 64, 0), {}
    objective = build_objective(config, SPEC).to(device.choose_device("auto"))
    for each in (range(1), steps):
        training = assemble(config, objective, SPEC, samples, 4000, Seeds())
        training.optimizer.load_state(state)
        watched = replace(training, batch=lambda step, read=training.batch: on_batch(step, read(step)))
        recorded, state = (
            train_recorded(watched, each, config, [], samples, Noise(SPEC, 0, 1)),
            training.optimizer.state(),
        )
    return recorded


@pytest.mark.device
@pytest.mark.parametrize(("optimizer", "name"), [*((each, "lejepa") for each in OPTIMIZERS), ("adamw", "spectral")])
def test_a_gpu_is_waited_for_in_one_step_of_ten_at_most(optimizer, name, device_waits):
    counts = {}
    recorded = second_round(
        optimizer, range(100, 142), lambda step, batch: counts.update({step: len(device_waits)}) or batch, name
    )
    waiting = [step for step in range(101, 141) if counts[step + 1] > counts[step]]
    assert not recorded.error and 125 in waiting and len(waiting) <= 4
    assert [point.step for point in recorded.trace.points] == list(range(100, 142))


@pytest.mark.device
def test_a_loss_that_is_read_late_is_still_dated_and_traced_to_its_batch():
    def spoiled(step, batch):
        return replace(batch, tensors={"x": batch.x * torch.nan}) if step == 104 else batch

    trace = second_round("adamw", range(100, 160), spoiled).trace
    assert (trace.breaks[0].step, trace.breaks[0].bad_inputs) == (104, 8 * 16 * 16)
    assert trace.points[-1].step <= 125


@pytest.fixture
def gpus(monkeypatch):
    """What torch says of CUDA, which a CPU build cannot be made to say."""

    def have(count, usable):
        found = torch.device("cuda") if usable else None
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: found)
        answers = {"device_count": count, "is_available": usable, "set_device": None, "get_device_name": "a GPU"}
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, it=answer: it)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)

    return have


def test_a_gpu_whose_driver_is_too_old_is_not_claimed(gpus):
    gpus(1, usable=False)
    assert device.choose_device("auto").type == "cpu"
    with pytest.raises(InputError, match=r"train\.device: .* driver is probably too old"):
        device.choose_device("cuda")


def test_sites_that_train_at_once_take_a_gpu_each(gpus, monkeypatch):
    gpus(4, usable=True)
    config = load_config("digits", {"train.precision": "float32"})
    assert sites_at_once(current_environment(config, 8)) == 4
    assert sites_at_once(current_environment(load_config(config, {"train.device": "cuda:2"}), 8)) == 1
    monkeypatch.setattr(device, "_worker_number", 7)
    assert [str(device.device_here(name)) for name in ("cuda", "cuda:1", "cpu")] == ["cuda:3", "cuda:1", "cpu"]


def test_on_ray_the_head_node_does_not_choose_the_precision():
    assert current_environment(load_config("digits", {"runner": {"kind": "ray", "gpus": 1}}), 4).precision == "auto"


@pytest.mark.parametrize(
    ("changes", "width"),
    [
        ({"runner.gpus": 1}, 512),
        ({"train.device": "cuda", "seed": 3}, 512),
        ({}, 192),
        ({"runner.gpus": 1, "train.steps": 4000}, 192),
        ({"runner.gpus": 1, "gpu": {}}, 192),
    ],
)
def test_a_preset_sizes_itself_for_a_gpu_and_says_so_unless_the_user_chose_a_size(changes, width):
    init = resolve_init(load_config("images", {"runner.kind": "ray"} | changes))
    assert init.config.model.width == width
    assert any("Sized for a GPU" in note and "model.width=512" in note for note in init.notes) == (width == 512)
    assert (resolve_init(init.config).config, init.config.train.steps == 4000) == (init.config, width == 192)


@pytest.mark.parametrize("preset", ["fashion-mnist", "images", "signals", "spectral"])
def test_each_of_a_presets_gpu_sizes_is_applied_and_gives_way_to_the_users_own(preset):
    def value(config, key):
        return operator.attrgetter(key)(config)

    on_gpu = {"runner.kind": "ray", "runner.gpus": 1}
    small = load_config(preset, on_gpu)
    large = resolve_init(small).config
    assert large.model.width > small.model.width
    for key, size in small.gpu.items():
        assert value(large, key) == size
        chosen = resolve_init(load_config(preset, on_gpu | {key: value(small, key)})).config
        assert (value(chosen, key), chosen.model.width) == (value(small, key), small.model.width)
