"""Bugs that raise no error, each beside the sound loops that look like it."""

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss, nll_loss, normalize, one_hot
from torch.optim import SGD, Adam

import jepaflow
from jepaflow.tasks.faults.diagnosis import diagnose
from jepaflow.tasks.faults.trace import Trace


def plain(model, x, y):
    return cross_entropy(model(x), y)


@pytest.fixture
def trained(fit, digits):
    """Trains with this loss, first for `before` steps that are not watched."""

    def run(model, loss=plain, lr=3e-3, steps=100, before=0, **options):
        optimizer = Adam(model.parameters(), 1e-2)

        def step(number, x, y):
            optimizer.zero_grad()
            (value := loss(model, x, y)).backward()
            optimizer.step()
            return value.item()

        for rows in torch.randint(1400, (before, 64)):
            step(0, digits.x[rows], digits.y[rows])
        optimizer.param_groups[0]["lr"] = lr
        return fit(model, optimizer, steps, step=step, **options)

    return run


@pytest.mark.parametrize(
    ("outputs", "loss"),
    [
        (10, lambda model, x, y: cross_entropy(model(x), y.flip(0))),
        (1, lambda model, x, y: (model(x) - y / 9).square().mean()),  # [B, 1] against [B]
    ],
)
def test_labels_out_of_step_teach_nothing(trained, mlp, named, outputs, loss, tmp_path):
    watch = trained(mlp(outputs=outputs), loss)
    assert named(watch) == ["not_learning"]
    watch.save(tmp_path / "trace.json")
    assert diagnose(Trace.load(tmp_path / "trace.json")) == watch.diagnose()


def test_wrong_labels_that_are_memorised_show_in_the_held_out_loss(fit, mlp, named, digits, monkeypatch):
    monkeypatch.setattr(digits, "y", digits.y.flip(0))
    model = mlp(depth=1)
    watch = fit(model, Adam(model.parameters(), 1e-2), 200, samples=100, validate=True)
    assert named(watch) == ["not_learning"]
    assert "held-out loss" in watch.diagnose()[0].evidence


def contrastive(model, x, y):
    first, second = (normalize(model(x + 0.1 * torch.randn_like(x))) for _ in range(2))
    return cross_entropy(first @ second.T, torch.arange(len(x)))


@pytest.mark.parametrize(
    "options",
    [
        {"before": 150, "lr": 1e-6},
        {"before": 150, "lr": 1e-6, "loss": lambda model, x, y: cross_entropy(model(x), y, label_smoothing=0.1)},
        {"before": 80, "loss": contrastive},
        {"lr": 2e-4},
    ],
    ids=["converged", "converged on soft labels", "converged far above zero", "slow"],
)
def test_a_flat_loss_alone_is_no_fault(trained, mlp, named, options):
    watch = trained(mlp(depth=1), **options)
    assert named(watch) == []


def test_a_policy_gradient_s_loss_need_not_fall(trained, mlp, named):
    def reinforce(model, x, y):
        policy = torch.distributions.Categorical(logits=model(x))
        reward = ((action := policy.sample()) == y).float()
        return -(policy.log_prob(action) * (reward - reward.mean())).mean()

    assert named(trained(mlp(depth=1), reinforce, 1e-3)) == []


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("inside", [True, False])
def test_a_softmax_before_cross_entropy_is_named(trained, mlp, named, classes, inside):
    model = nn.Sequential(mlp(outputs=classes), nn.Softmax(1) if inside else nn.Identity())
    watch = trained(model, lambda model, x, y: cross_entropy(model(x) if inside else model(x).softmax(1), y % classes))
    assert named(watch) == ["softmax_before_cross_entropy"]


@pytest.mark.parametrize(
    ("last", "loss"),
    [
        (nn.Softmax(1), lambda output, y: nll_loss(output.log(), y)),
        (nn.Softmax(1), lambda output, y: mse_loss(output, one_hot(y, 10).float())),
        (nn.LogSoftmax(1), cross_entropy),
        (nn.Identity(), lambda output, y: 1 + nll_loss(output.softmax(1), y)),
    ],
)
def test_sound_losses_on_probabilities_are_not(trained, mlp, named, last, loss):
    assert named(trained(nn.Sequential(mlp(depth=1), last), lambda model, x, y: loss(model(x), y), steps=60)) == []


@pytest.mark.parametrize("optimizer", [lambda p: SGD(p, 0.1, 0.9), lambda p: Adam(p, 3e-3)])
@pytest.mark.parametrize(("unscaled", "expected"), [(True, []), (False, ["clipped_before_unscale"])])
def test_clipping_must_follow_unscaling(fit, mlp, named, optimizer, unscaled, expected):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = optimizer(model.parameters())

    def step(number, x, y):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = plain(model, x, y)
        scaler.scale(loss).backward()
        if unscaled:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        scaler.step(optimizer)
        scaler.update()
        return loss

    assert named(fit(model, optimizer, 55, step=step)) == expected


@pytest.mark.parametrize(("every", "set_to_none"), [(2, True), (4, False), (20, True)])
def test_zero_grad_inside_accumulation_is_named(fit, mlp, named, every, set_to_none):
    model = mlp()
    optimizer = Adam(model.parameters(), 3e-3)

    def step(number, x, y):
        optimizer.zero_grad(set_to_none)
        (loss := plain(model, x, y) / every).backward()
        if (number + 1) % every == 0:
            optimizer.step()
        return loss

    assert named(fit(model, optimizer, 80, step=step)) == ["zero_grad_in_accumulation"]


def micro_batches(model, x, y):
    for rows in torch.arange(32).chunk(2):
        model.zero_grad()
        plain(model, x[rows], y[rows]).backward()


def adversarial(model, x, y):
    plain(model, x.requires_grad_(), y).backward()
    model.zero_grad()
    plain(model, (x + 0.02 * x.grad.sign()).detach(), y).backward()


def sharpness_aware(model, x, y):
    plain(model, x, y).backward()
    moves = [(weight.data, 0.05 * weight.grad) for weight in model.parameters()]
    [weight.add_(move) for weight, move in moves]
    model.zero_grad()
    plain(model, x, y).backward()
    [weight.sub_(move) for weight, move in moves]


def clipped_one_by_one(model, x, y):
    parts = []
    for rows in torch.arange(32).chunk(2):
        model.zero_grad()
        plain(model, x[rows], y[rows]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        parts.append([weight.grad for weight in model.parameters()])
    for weight, *gradients in zip(model.parameters(), *parts, strict=True):
        weight.grad = sum(gradients)


def meta_learning(model, x, y):
    weights = dict(model.named_parameters())
    inner = torch.autograd.grad(plain(model, x[:16], y[:16]), list(weights.values()))
    adapted = {name: weight - 0.1 * gradient for (name, weight), gradient in zip(weights.items(), inner, strict=True)}
    cross_entropy(torch.func.functional_call(model, adapted, x[16:]), y[16:]).backward()


@pytest.mark.parametrize("backward", [micro_batches, adversarial, sharpness_aware, clipped_one_by_one, meta_learning])
def test_gradients_that_are_cleared_on_purpose_are_not(fit, mlp, named, backward):
    model = mlp(depth=1)
    optimizer = Adam(model.parameters(), 3e-3)

    def step(number, x, y):
        optimizer.zero_grad()
        backward(model, x, y)
        optimizer.step()
        with torch.no_grad():
            return plain(model, x, y)

    assert named(fit(model, optimizer, 20, step=step)) == ["zero_grad_in_accumulation"] * (backward is micro_batches)


def test_neither_side_of_a_gan_is_warned_of(mlp, named, digits):
    critic, generator = mlp(1, nn.SiLU, outputs=1), mlp(1, nn.SiLU, outputs=64)
    optimizers = {side: Adam(side.parameters(), 1e-3, (0.5, 0.999)) for side in (critic, generator)}

    def update(side, *judged):
        optimizers[side].zero_grad()
        loss = sum(binary_cross_entropy_with_logits(critic(x), torch.full((32, 1), label)) for x, label in judged)
        loss.backward()
        optimizers[side].step()
        return loss

    with jepaflow.watch(critic, optimizers[critic]) as one, jepaflow.watch(generator, optimizers[generator]) as other:
        for rows in torch.randint(1400, (100, 32)):
            one.step(update(critic, (digits.x[rows], 1.0), (generator(torch.randn(32, 64)), 0.0)))
            other.step(update(generator, (generator(torch.randn(32, 64)), 1.0)))
    assert (named(one), named(other)) == ([], [])


def test_eval_mode_left_on_with_dropout_is_dated(trained, mlp):
    calls = iter(range(99))
    model = nn.Sequential(nn.Dropout(0.1), mlp())
    watch = trained(model, lambda model, x, y: plain(model.train(next(calls) < 33), x, y), steps=50)
    assert [(it.cause, it.step) for it in watch.diagnose()] == [("dropout_eval_mode", 33)]


@pytest.mark.parametrize("whole_model", [True, False])
@pytest.mark.parametrize("frozen", [True, False])
def test_a_backbone_may_be_in_eval_mode_only_if_it_is_frozen(trained, named, frozen, whole_model):
    backbone = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.1), nn.ReLU()).requires_grad_(not frozen).eval()
    model = nn.Sequential(backbone, nn.Linear(64, 10))
    assert named(trained(model.eval() if whole_model else model, steps=10)) == ["dropout_eval_mode"] * (not frozen)
