import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.training import TrainConfig
from jepaflow.models.batch import Batch
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.training.batches import SampleOrder
from jepaflow.tasks.training.device import autocast, choose_device
from jepaflow.tasks.training.loop import Proximal, Training, train
from jepaflow.tasks.training.optimizers.base import build_optimizer
from jepaflow.tasks.training.schedule import learning_rate

SPEC = InputSpec(kind="image", channels=("grey",), size=(16, 16), mean=(0.5,), std=(0.3,))
BATCH = Batch({"x": torch.rand(8, 1, 16, 16, generator=torch.Generator().manual_seed(0))}, *[torch.arange(8)] * 2)


def training(*overrides, precision="float32", proximal=0):
    config = load_config("digits", ["model.width=16", *overrides])
    objective = build_objective(config, SPEC)
    return Training(
        objective=objective,
        optimizer=build_optimizer(objective, config.train),
        batch=lambda step: BATCH,
        learning_rate=lambda step: 0.01,
        total_steps=20,
        generator=torch.Generator().manual_seed(0),
        precision=autocast(precision, torch.device("cpu")),
        add_penalty_gradients=Proximal(objective, proximal) if proximal else None,
    )


def test_training_goes_on_bit_for_bit_from_saved_state():
    whole, first, second = training(), training(), training()
    list(train(whole, range(6)))
    list(train(first, range(3)))
    second.objective.load_state_dict(first.objective.weights())
    second.optimizer.load_state(first.optimizer.state())
    second.generator.set_state(first.generator.get_state())
    list(train(second, range(3, 6)))
    torch.testing.assert_close(second.objective.weights(), whole.objective.weights(), rtol=0, atol=0)


def test_gradients_are_clipped():
    clipped = training("train.clip=0.001")
    next(train(clipped, range(1)))
    gradients = [parameter.grad for parameter in clipped.objective.parameters()]
    assert torch.nn.utils.get_total_norm(gradients).item() == pytest.approx(0.001, rel=1e-3)


def test_mixed_precision_computes_in_bfloat16_and_keeps_float32_weights():
    mixed = training(precision="bfloat16")
    step, exact = next(train(mixed, range(1))), next(train(training(), range(1)))
    assert step.outcome.features.dtype == torch.bfloat16
    assert step.outcome.loss.item() == pytest.approx(exact.outcome.loss.item(), rel=0.05)
    assert {parameter.dtype for parameter in mixed.objective.parameters()} == {torch.float32}


def test_fedprox_keeps_a_site_near_the_global_weights():
    def drift(strength):
        site = training(proximal=strength)
        start = torch.cat([parameter.detach().flatten() for parameter in site.objective.parameters()])
        list(train(site, range(20)))
        return (torch.cat([parameter.flatten() for parameter in site.objective.parameters()]) - start).norm()

    assert drift(10) < 0.3 * drift(0)


def test_the_learning_rate_warms_up_then_follows_a_cosine():
    config = TrainConfig(lr=1, warmup=0.1, final_lr_ratio=0.2)
    rates = [learning_rate(config, step, 100) for step in (0, 9, 10, 55, 100)]
    assert rates == pytest.approx([0.1, 1, 1, 0.6, 0.2])


@given(st.integers(1, 50), st.integers(2, 70))
def test_every_epoch_sees_every_sample_once(samples, batch_size):
    order = SampleOrder(samples, batch_size, seed=0)
    rows = np.concatenate([order.rows(step) for step in range(samples)])
    assert (np.sort(rows.reshape(-1, samples)) == np.arange(samples)).all()
    assert (SampleOrder(samples, batch_size, seed=0).rows(samples - 1) == rows[-order.batch_size :]).all()


def test_a_device_that_is_not_there_is_named():
    with pytest.raises(InputError, match="no cuda:99"):
        choose_device("cuda:99")
