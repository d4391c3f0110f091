"""Loops that look odd and are sound."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.optim import LBFGS, SGD, Adam, SparseAdam, lr_scheduler


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("place", range(3))
def test_zero_grad_may_stand_anywhere(fit, mlp, named, place, set_to_none):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1, 0.9)

    def step(number, x, y):
        losses = []
        calls = [lambda: losses.append(cross_entropy(model(x), y)), lambda: (losses[0].backward(), optimizer.step())]
        calls.insert(place, lambda: optimizer.zero_grad(set_to_none))
        for call in calls:
            call()
        return losses[0]

    assert named(fit(model, optimizer, 50, step=step)) == []


@pytest.mark.parametrize("every", [4, 32])
def test_gradient_accumulation(fit, mlp, named, every):
    model = mlp()
    optimizer = Adam(model.parameters(), 3e-3)

    def step(number, x, y):
        loss = cross_entropy(model(x), y) / every
        loss.backward()
        if (number + 1) % every == 0:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    assert named(fit(model, optimizer, 150, step=step)) == []


@pytest.mark.parametrize("optimizer", [lambda p: Adam(p, 1e-2), lambda p: SGD(p, 0.05, 0.9)])
def test_a_passing_spike(fit, mlp, named, optimizer):
    model = mlp()
    optimizer = optimizer(model.parameters())

    def step(number, x, y):
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y) * (10 if number == 100 else 1)
        loss.backward()
        optimizer.step()
        return loss

    watch = fit(model, optimizer, 200, step=step)
    assert named(watch) == []
    norms = {shot.step: shot.layers["0.weight"].grad_norm for shot in watch.trace.snapshots}
    assert norms[100] > 3 * norms[75]


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 120),
        lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, 0, 120),
        lambda optimizer: lr_scheduler.StepLR(optimizer, 40),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=121),
        lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 20),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 1e-5, 1e-2, 15),
    ],
)
def test_schedules_at_their_right_pace(fit, mlp, named, scheduler):
    model = mlp()
    optimizer = Adam(model.parameters(), 3e-3)
    assert named(fit(model, optimizer, scheduler=scheduler(optimizer))) == []


def test_a_small_but_live_first_layer(fit, mlp, named):
    model = mlp()
    model[0].weight.data *= 1e-3
    assert named(fit(model, validate=True)) == []


def test_a_layer_and_its_batchnorm_frozen_on_purpose(fit, mlp, named):
    model = mlp(norm=nn.BatchNorm1d)
    model[:2].requires_grad_(False).eval()
    assert named(fit(model)) == []


def test_a_layer_frozen_midway_that_keeps_a_gradient_of_zeros(fit, mlp, named):
    model = mlp(norm=nn.BatchNorm1d)
    optimizer = Adam(model.parameters(), 3e-3)

    def step(number, x, y):
        if number == 10:
            model[:2].requires_grad_(False).eval()
        optimizer.zero_grad(set_to_none=False)
        loss = cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    assert named(fit(model, optimizer, 60, step=step)) == []


def test_a_transformer_with_a_spare_head(fit, named):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.pooler, self.head = nn.Linear(16, 32), nn.Linear(32, 32), nn.Linear(128, 10)
            self.block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)

        def forward(self, x):
            tokens = self.block(self.embed(x.view(-1, 4, 16)))
            self.pooled = self.pooler(tokens[:, 0])
            return self.head(tokens.flatten(1))

    assert named(fit(Net(), steps=80, validate=True)) == []


def test_a_second_optimizer_that_is_not_watched(fit, mlp, named):
    model = mlp()
    body, head = Adam(model[:-1].parameters(), 3e-3), SGD(model[-1].parameters(), 0.1)

    def step(number, x, y):
        model.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        body.step()
        head.step()
        return loss

    assert named(fit(model, body, 60, step=step)) == []


def test_a_discriminator_that_the_generator_also_sends_gradients_to(fit, mlp, named):
    critic, generator = mlp(outputs=1), mlp(outputs=64)
    critic_optimizer, generator_optimizer = Adam(critic.parameters()), Adam(generator.parameters())

    def discriminator_loss(x, label):
        return binary_cross_entropy_with_logits(critic(x), torch.full((len(x), 1), label))

    def step(number, x, y):
        fake = generator(torch.randn_like(x))
        generator_optimizer.zero_grad()
        discriminator_loss(fake, 1.0).backward()
        generator_optimizer.step()
        critic_optimizer.zero_grad()
        loss = discriminator_loss(x, 1.0) + discriminator_loss(fake.detach(), 0.0)
        loss.backward()
        critic_optimizer.step()
        return loss

    assert named(fit(critic, critic_optimizer, 60, step=step)) == []


def test_an_optimizer_that_calls_a_closure(fit, mlp, named):
    model = mlp()
    optimizer = LBFGS(model.parameters(), 0.1, max_iter=2, history_size=3, line_search_fn="strong_wolfe")

    def step(number, x, y):
        def closure():
            optimizer.zero_grad()
            loss = cross_entropy(model(x), y)
            loss.backward()
            return loss

        return optimizer.step(closure)

    watch = fit(model, optimizer, 30, step=step)
    assert named(watch) == []
    assert watch.trace.snapshots[-1].layers["0.weight"].grad_norm > 0


def test_sparse_gradients_and_integer_inputs(fit, named):
    model = nn.EmbeddingBag(64 * 17, 10, sparse=True)
    optimizer = SparseAdam(model.parameters(), 0.05)

    def step(number, x, y):
        optimizer.zero_grad()
        loss = cross_entropy(model((16 * x).long() + 17 * torch.arange(64)), y)
        loss.backward()
        optimizer.step()
        return loss

    assert named(fit(model, optimizer, 50, step=step)) == []


def test_lazy_layers_and_checkpoints_taken_while_watched(fit, named, tmp_path):
    model = nn.Sequential(nn.LazyLinear(32), nn.ReLU(), nn.LazyLinear(10))
    optimizer = Adam(model.parameters(), 3e-3)

    def step(number, x, y):
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        if number == 25:
            torch.save([copy.deepcopy(model), model, optimizer], tmp_path / "checkpoint.pt")
        return loss

    assert named(fit(model, optimizer, 60, step=step)) == []
    assert b"jepaflow" not in (tmp_path / "checkpoint.pt").read_bytes()
