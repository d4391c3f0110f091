"""Each cause, made for real in a hand-written loop."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, relu
from torch.optim import SGD, Adam, lr_scheduler

import jepaflow


@pytest.mark.parametrize("optimizer", [lambda p: Adam(p, 1.0), lambda p: SGD(p, 20.0), lambda p: SGD(p, 3.0, 0.9)])
def test_a_rate_that_kills_the_units_is_one_finding(fit, mlp, named, optimizer):
    model = mlp()
    watch = fit(model, optimizer(model.parameters()))
    assert named(watch) == ["lr_too_high"]
    assert "dead_units" in watch.diagnose()[0].consequences


@pytest.mark.parametrize("rate", [2.0, 1e30])
def test_a_regression_that_ends_in_nan_is_blamed_on_the_rate(fit, mlp, rate):
    model = mlp(outputs=1)
    optimizer = SGD(model.parameters(), rate)

    def step(number, x, y):
        optimizer.zero_grad()
        loss = mse_loss(model(x)[:, 0], y.float())
        loss.backward()
        optimizer.step()
        return loss.item()

    watch = fit(model, optimizer, 30, step=step)
    (finding,) = watch.diagnose()
    assert (finding.cause, finding.severity) == ("lr_too_high", "critical")
    assert "non_finite_loss" in finding.consequences
    assert any(layer.nans for layer in watch.trace.snapshots[-1].layers.values())


def test_a_rate_raised_midway_is_dated(fit, mlp):
    model = mlp()
    optimizer = Adam(model.parameters(), 3e-3)
    raised = lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 62 else 1000)
    finding = fit(model, optimizer, scheduler=raised).diagnose()[0]
    assert finding.cause == "lr_too_high"
    assert 62 <= finding.step <= 63


@pytest.mark.parametrize("optimizer", [lambda p: Adam(p, 1e-6), lambda p: SGD(p, 1e-4), lambda p: SGD(p, 0.0)])
def test_a_rate_that_moves_nothing_is_too_low(fit, mlp, named, optimizer):
    model = mlp()
    assert named(fit(model, optimizer(model.parameters()))) == ["lr_too_low"]


def test_a_large_embedding_table_does_not_pass_for_vanishing_gradients(fit, named):
    model = nn.Sequential(nn.EmbeddingBag(20_000, 32), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10))
    model.register_forward_pre_hook(lambda _, inputs: (16 * inputs[0]).long() + 17 * torch.arange(64))
    assert named(fit(model, SGD(model.parameters(), 1e-4), 50)) == ["lr_too_low"]


@pytest.mark.parametrize("optimizer", [lambda p: Adam(p, 1e-3), lambda p: SGD(p, 0.1)])
def test_a_deep_sigmoid_network_has_vanishing_gradients_not_a_low_rate(fit, mlp, named, optimizer):
    model = mlp(8, nn.Sigmoid)
    assert named(fit(model, optimizer(model.parameters()), 80)) == ["vanishing_gradients"]


@pytest.mark.parametrize(
    ("kind", "scheduler"),
    [
        ("decays_too_early", lambda optimizer: lr_scheduler.StepLR(optimizer, 5, 0.1)),
        ("decays_too_early", lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.8)),
        ("decays_too_early", lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, 0, 10)),
        ("outran_its_length", lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 5)),
        ("never_warms_up", lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 1e5)),
    ],
)
def test_a_scheduler_at_the_wrong_pace_is_named(fit, mlp, named, kind, scheduler):
    model = mlp()
    optimizer = Adam(model.parameters(), 3e-3)
    watch = fit(model, optimizer, scheduler=scheduler(optimizer))
    assert (named(watch), watch.diagnose()[0].kind) == (["scheduler_misconfigured"], kind)


@pytest.mark.parametrize(
    ("calls", "bug"),
    [
        (("backward", "step"), "missing_zero_grad"),
        (("zero_grad", "backward"), "missing_step"),
        (("backward",), "missing_step"),
        (("backward", "zero_grad", "step"), "detached_graph"),
        (("zero_grad", "step"), "detached_graph"),
    ],
)
def test_a_call_left_out_or_out_of_place_is_a_code_bug(fit, mlp, named, calls, bug):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1, 0.9)

    def step(number, x, y):
        loss = cross_entropy(model(x), y)
        for call in calls:
            getattr(loss if call == "backward" else optimizer, call)()
        return loss

    assert named(fit(model, optimizer, 60, step=step)) == [bug]


def test_a_detach_names_the_layers_that_it_cut_off(fit, mlp, named):
    model = mlp()
    model[3].register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
    watch = fit(model, steps=30)
    assert named(watch) == ["detached_graph"]
    assert watch.diagnose()[0].evidence.startswith("0.weight and 1 more")


def test_a_head_replaced_after_the_optimizer_was_built_is_left_out(fit, mlp, named):
    model = mlp()
    optimizer = Adam(model.parameters(), 3e-3)
    model[-1] = nn.Linear(32, 10)
    assert named(fit(model, optimizer, 30)) == ["parameters_not_in_optimizer"]


def test_an_optimizer_of_another_model_leaves_everything_out(fit, mlp, named):
    assert named(fit(mlp(), Adam(mlp().parameters()), 60)) == ["parameters_not_in_optimizer"]


def test_an_exception_passes_through_and_is_diagnosed(mlp, digits, named):
    model = nn.Sequential(nn.Linear(64, 16), nn.Sigmoid(), nn.ReLU(inplace=True), nn.Linear(16, 10))
    with pytest.raises(RuntimeError, match="inplace"), jepaflow.watch(model, Adam(model.parameters())) as watch:
        cross_entropy(model(digits.x), digits.y).backward()
    assert named(watch) == ["inplace_operation"]


def test_eval_mode_left_on_after_a_validation_is_dated(fit, mlp):
    model = mlp(norm=nn.BatchNorm1d)
    optimizer = Adam(model.parameters(), 3e-3)

    def step(number, x, y):
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        if number == 32:
            model.eval()
        return loss

    watch = fit(model, optimizer, 60, step=step)
    assert [(it.cause, it.step) for it in watch.diagnose()] == [("batchnorm_eval_mode", 33)]
    assert "1" in watch.trace.snapshots[-1].eval_modules


def test_dead_units_are_found_behind_a_functional_relu(fit, named):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(1, 16, 3, 2), nn.Linear(144, 10)
            self.conv.bias.data = torch.tensor([1.0] + 15 * [-5.0])

        def forward(self, x):
            return self.head(relu(self.conv(x.view(-1, 1, 8, 8))).flatten(1))

    watch = fit(Net(), steps=50)
    assert named(watch) == ["dead_units"]
    assert watch.trace.snapshots[-1].layers["conv.weight"].dead == 15 / 16


@pytest.mark.parametrize("rectified_first", [False, True])
def test_dead_units_are_counted_in_the_layer_that_the_relu_follows(fit, rectified_first):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm, self.head = nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Linear(16, 10)
            (self.linear if rectified_first else self.norm).bias.data = torch.tensor([1.0] + 15 * [-9.0])

        def forward(self, x):
            x = self.linear(x)
            return self.head(self.norm(x.relu_()) if rectified_first else relu(self.norm(x)))

    layers = fit(Net(), steps=50).trace.snapshots[-1].layers
    assert layers["linear.weight"].dead == (15 / 16 if rectified_first else None)
    assert rectified_first or layers["norm.weight"].dead == 15 / 16


@pytest.mark.parametrize(("place", "value"), [("x", math.nan), ("x", math.inf), ("y", math.nan)])
def test_one_bad_value_is_not_blamed_on_a_high_rate(fit, mlp, place, value):
    model = mlp(outputs=1)
    optimizer = Adam(model.parameters(), 2e-2)

    def step(number, x, y):
        batch = {"x": x, "y": y[:, None] / 9}
        if number == 43:
            batch[place][5, 0] = value
        optimizer.zero_grad()
        loss = mse_loss(model(batch["x"]), batch["y"])
        loss.backward()
        optimizer.step()
        return loss

    findings = fit(model, optimizer, 60, step=step).diagnose()
    assert [(it.cause, it.severity, it.step) for it in findings] == [("non_finite_input", "critical", 43)]


def test_memorising_a_few_samples_is_overfitting(fit, mlp, named):
    assert named(fit(mlp(), steps=300, samples=30, validate=True)) == ["overfitting"]


def test_independent_faults_are_separate_findings(fit, mlp, named, digits):
    model = mlp(norm=nn.BatchNorm1d).eval()
    watch = fit(model, Adam(model.parameters(), 1.0), 60)
    watch.check_split(digits.x, digits.x[:100])
    assert sorted(named(watch)) == ["batchnorm_eval_mode", "data_leakage", "lr_too_high"]


@pytest.mark.parametrize(("momentum", "expected"), [(None, "collapse"), (1.0, "ema_misconfigured")])
def test_a_hand_written_jepa_is_diagnosed_from_its_features(mlp, digits, named, momentum, expected):
    online = mlp(outputs=32)
    target = online if momentum is None else copy.deepcopy(online).requires_grad_(False)
    optimizer = Adam(online.parameters(), 3e-3)
    with jepaflow.watch(online, optimizer, ema=None if momentum is None else target) as watch:
        for _ in range(130):
            x = digits.x[torch.randint(1400, (32,))]
            prediction, latents = online(x * (torch.rand_like(x) < 0.5)), target(x)
            loss = mse_loss(prediction, latents)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            watch.step(loss, features=latents, prediction=prediction, target=latents)
    assert named(watch) == [expected]


def test_a_short_trace_cannot_tell(fit, mlp):
    model = mlp()
    for steps in (0, 10):
        findings = fit(model, Adam(model.parameters(), 1e-7), steps).diagnose()
        assert [(it.cause, it.severity) for it in findings] == [("cannot_tell", "info")]


@pytest.mark.parametrize(("place", "kind"), [("x", None), ("y", "target")])
def test_a_bad_batch_that_was_skipped_is_not_blamed_for_a_later_nan(fit, mlp, place, kind):
    model = mlp(outputs=1)
    optimizer = Adam(model.parameters(), 3e-3)

    def step(number, x, y):
        batch = {"x": x, "y": y[:, None] / 9}
        if number in (10, 43):
            batch["x" if number == 10 else place][5, 0] = math.nan
        optimizer.zero_grad()
        loss = mse_loss(model(batch["x"]), batch["y"])
        if number != 10:
            loss.backward()
            optimizer.step()
        return loss

    finding = fit(model, optimizer, 60, step=step).diagnose()[0]
    assert (finding.cause, finding.kind, finding.severity, finding.step) == ("non_finite_input", kind, "critical", 43)


def test_a_cosine_that_climbs_back_is_dated_rightly_in_a_thinned_trace(fit, mlp):
    model = mlp(depth=1)
    optimizer = SGD(model.parameters(), 0.05)
    watch = fit(model, optimizer, 1050, scheduler=lr_scheduler.CosineAnnealingLR(optimizer, 500))
    assert any(point.steps > 1 for point in watch.trace.points)
    (finding,) = [it for it in watch.diagnose() if it.kind == "outran_its_length"]
    assert finding.step == pytest.approx(500, abs=3)
