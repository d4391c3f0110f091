import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from schedulefree import AdamWScheduleFree
from torch import nn

from jepaflow.configs.loading import load_config
from jepaflow.configs.training import TrainConfig
from jepaflow.models.batch import Batch
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.training.device import autocast
from jepaflow.tasks.training.loop import Training, prepare_for_evaluation, train
from jepaflow.tasks.training.optimizers.base import OPTIMIZERS, StepContext, build_optimizer
from jepaflow.tasks.training.optimizers.muon import orthogonalise
from jepaflow.tasks.training.schedule import learning_rate

SPEC = InputSpec(kind="image", channels=("grey",), size=(16, 16), mean=(0.5,), std=(0.3,))
BATCH = Batch({"x": torch.rand(16, 1, 16, 16, generator=torch.Generator().manual_seed(0))}, *[torch.arange(16)] * 2)


def training(optimizer):
    config = load_config("digits", ["model.width=16", "model.projector=[16, 8]", f"train.optimizer={optimizer}"])
    objective = build_objective(config, SPEC)
    return Training(
        objective=objective,
        optimizer=build_optimizer(objective, config.train),
        batch=lambda step: BATCH,
        learning_rate=lambda step: 0.02,
        total_steps=20,
        generator=torch.Generator().manual_seed(0),
        precision=autocast("float32", torch.device("cpu")),
    )


def descend(optimizer, loss, steps, lr=0.01):
    for number in steps:
        optimizer.step(StepContext(number, BATCH, lr, lambda: loss().backward()))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_bit_for_bit_from_a_round_s_end(name):
    first, second = training(name), training(name)
    list(train(first, range(3)))
    prepare_for_evaluation(first, 3)
    second.objective.load_state_dict(first.objective.weights())
    second.optimizer.load_state(first.optimizer.state())
    second.generator.set_state(first.generator.get_state())
    for going_on in (first, second):
        list(train(going_on, range(3, 6)))
    torch.testing.assert_close(second.objective.weights(), first.objective.weights(), rtol=0, atol=0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_solves_least_squares(name):
    torch.manual_seed(0)
    model, truth, x = nn.Linear(4, 3), nn.Linear(4, 3).requires_grad_(False), torch.randn(32, 4)
    optimizer = build_optimizer(model, TrainConfig(optimizer=name, weight_decay=0))

    def loss():
        return (model(x) - truth(x)).square().mean()

    before = loss().item()
    descend(optimizer, loss, range(150), lr=0.03)
    optimizer.to_evaluation_weights()
    assert loss().item() < 0.01 * before


def test_nadamw_has_a_constant_momentum():
    model = nn.Linear(1, 1, bias=False)
    start = model.weight.item()
    descend(build_optimizer(model, TrainConfig(optimizer="nadamw", weight_decay=0)), model.weight.sum, range(1), lr=1)
    # g = 1, so m = 0.1, and the step is β m / (1 − β²) + (1 − β) g / (1 − β).
    assert start - model.weight.item() == pytest.approx(0.09 / 0.19 + 1, rel=1e-5)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 24), st.integers(1, 60), st.integers(1, 24), st.sampled_from([1e-12, 1.0, 1e9]))
def test_orthogonalising_is_the_quintic_on_each_singular_value(rows, columns, rank, scale):
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(rows, rank, generator=generator) @ torch.randn(rank, columns, generator=generator)
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalise(scale * matrix), (left * values @ right).float(), atol=5e-3, rtol=0)


def test_muon_on_a_channels_last_kernel_is_torch_s_on_the_flat_matrix():
    torch.manual_seed(0)
    layer = nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)
    start, pull = layer.weight.detach().flatten(1).clone(), torch.randn(8, 36)
    flat, bias = nn.Parameter(start.clone()), nn.Parameter(layer.bias.detach().clone())
    ours = build_optimizer(layer, TrainConfig(optimizer="muon", weight_decay=0.1, clip=None))
    descend(ours, lambda: (layer.weight.flatten(1) - pull).square().sum() + layer.bias.square().sum(), range(3))
    theirs = [
        torch.optim.Muon([flat], 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([bias], 0.01, weight_decay=0),
    ]
    for _ in range(3):
        flat.grad, bias.grad = 2 * (flat.detach() - pull), 2 * bias.detach()
        for optimizer in theirs:
            optimizer.step()
    assert (layer.weight.flatten(1) - flat).norm() < 0.05 * (flat - start).norm()  # theirs is in bfloat16
    torch.testing.assert_close(layer.bias, bias)


def test_schedule_free_rounds_are_the_package_s_unbroken_run():
    torch.manual_seed(0)
    model, config = nn.Linear(4, 3, bias=False), TrainConfig(optimizer="schedule_free_adamw", clip=None)
    plain, state = copy.deepcopy(model), {}
    for first in range(0, 30, 10):
        optimizer = build_optimizer(model, config)
        optimizer.load_state(state)
        descend(optimizer, lambda: (model.weight - 1).square().sum(), range(first, first + 10))
        optimizer.to_evaluation_weights()
        state = optimizer.state()
    theirs = AdamWScheduleFree(plain.parameters(), 0.01, weight_decay=config.weight_decay)
    theirs.train()
    for _ in range(30):
        plain.weight.grad = 2 * (plain.weight.detach() - 1)
        theirs.step()
    theirs.eval()
    torch.testing.assert_close(model.weight, plain.weight)
    assert learning_rate(config, 99, 100) == config.lr


def test_schedule_free_sites_that_pull_apart_stay_together():
    """Left private, each z would run off towards its own site's optimum, 0.1 further each round."""
    config = TrainConfig(optimizer="schedule_free_adamw", weight_decay=0, clip=None)
    shared, states = torch.zeros(1, 1), [{}, {}]
    for first in range(0, 200, 10):
        sent = []
        for site, pull in enumerate((-1, 1)):
            model = nn.Linear(1, 1, bias=False)
            model.load_state_dict({"weight": shared})
            optimizer = build_optimizer(model, config)
            optimizer.load_state(states[site])
            descend(optimizer, lambda: pull * model.weight.sum(), range(first, first + 10))  # noqa: B023
            optimizer.to_evaluation_weights()
            states[site] = optimizer.state()
            sent.append(model.weight.detach())
        shared = sum(sent) / 2
    assert (states[0]["weight/z"] - states[1]["weight/z"]).abs() < 0.35


def test_batchnorm_statistics_belong_to_the_evaluation_weights():
    trained = training("schedule_free_adamw")
    trained.objective.views = lambda batch, generator: torch.stack([batch.x, batch.x.flip(-1)])
    list(train(trained, range(10)))
    convolution, norm, *_ = trained.objective.backbone.encoder.layers
    seen = []
    convolution.register_forward_hook(lambda _module, _inputs, output: seen.append(output.mean((0, 2, 3))))
    stale = norm.running_mean.clone()
    prepare_for_evaluation(trained, 10)
    torch.testing.assert_close(norm.running_mean, seen[-1])
    assert not torch.allclose(stale, seen[-1], atol=1e-3)
    assert norm.momentum == 0.1
