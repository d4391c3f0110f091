import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from jepaflow.configs.loading import load_config
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.models.batch import Batch
from jepaflow.models.diffusion import alpha_bars, diffuse
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.registry import build_objective
from jepaflow.models.objectives.spectral import Agreement
from jepaflow.models.statistics.moments import Moments
from jepaflow.models.statistics.spectrum import ridge_whitening
from jepaflow.tasks.training.device import choose_device

IMAGES = InputSpec(kind="image", channels=("grey",), size=(8, 8), mean=(0.5,), std=(0.3,))
VECTORS = InputSpec(kind="image", channels=tuple(map(str, range(20))), size=(1, 1), mean=(0,) * 20, std=(1,) * 20)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def build(spec=IMAGES, depth=2, **spectral):
    model = {"objective": "spectral", "width": 32, "depth": depth, "projector": (32, 1)}
    return build_objective(Config(model=model, spectral={"outputs": 3} | spectral), spec)


def batch_of(x):
    return Batch({"x": x}, torch.arange(len(x)), torch.arange(len(x)))


def images(count=23):
    return batch_of(torch.rand(count, *IMAGES.shape, generator=seeded(1)))


def gradients(objective):
    return torch.cat([parameter.grad.flatten() for parameter in objective.parameters()])


@pytest.mark.parametrize("chunk", [1, 5, 23])
def test_the_chunked_gradient_is_autograds_of_the_whole_batchs_loss(chunk):
    chunked, plain, batch, generator = build(chunk=chunk), build(), images(), seeded()
    outcome = chunked.backward(batch, seeded(), nullcontext)

    first, last = plain.config.train_timesteps
    alpha_bar = alpha_bars("linear")[torch.randint(first, last + 1, (), generator=generator)]
    views = diffuse(batch.x, torch.randn(2, *batch.x.shape, generator=generator), alpha_bar, plain.backbone.normalise)
    a, b = (plain.backbone.embed_noisy(view, alpha_bar).double() for view in views)
    a = a.detach()
    whitening = ridge_whitening(a.T.cov(correction=0), plain.config.ridge)
    a, b = ((view - a.mean(0)) @ whitening for view in (a, b))
    loss = -(a / a.std(0, correction=0) * b / b.std(0, correction=0)).mean()
    loss.backward()

    assert outcome.loss.item() == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(gradients(chunked), gradients(plain), atol=1e-5, rtol=1e-3)


def test_activations_are_held_for_one_chunk_at_a_time():
    objective, events = build(chunk=10), []

    def note(module, inputs, output):
        if output.requires_grad:
            events.append(len(output))
            output.register_hook(lambda _: events.append("freed"))

    objective.backbone.encoder.head.register_forward_hook(note)
    objective.backward(images(), seeded(), nullcontext)
    assert events == [10, "freed", 10, "freed", 3, "freed"]


def test_the_embedder_reads_a_view_as_the_encoder_reads_the_noisy_sample():
    objective, batch = build().eval(), images()
    from_views, _ = objective.embedder()(objective.views(batch, seeded())[0])
    torch.testing.assert_close(from_views, objective(batch, seeded()).features)


def test_a_held_out_batch_smaller_than_the_outputs_can_still_agree_fully():
    outcome = build(outputs=24, embed_timestep=0).eval()(images(10), seeded())
    assert torch.cosine_similarity(outcome.prediction, outcome.target, 2).mean() > 0.99


def test_a_step_reports_both_kinds_of_eigenvalue_largest_first():
    outcome = build().backward(images(), seeded(), nullcontext)
    correlations = (outcome.prediction * outcome.target).mean((0, 1))
    variances = torch.linalg.eigvalsh(outcome.features.T.cov(correction=0))
    for name, values in (("eigenvalue", correlations), ("covariance_eigenvalue", variances)):
        logged = [outcome.terms[f"{name}_{rank}"].item() for rank in (1, 2, 3)]
        assert logged == pytest.approx(sorted(values.tolist(), reverse=True), rel=1e-3)


def test_a_collapsed_encoder_scores_zero_and_a_broken_one_nan():
    objective = build()
    for weight, check in ((0.0, lambda loss: loss == 0), (math.nan, math.isnan)):
        objective.backbone.encoder.head.weight.data.fill_(weight)
        assert check(objective.backward(images(), seeded(), nullcontext).loss.item())


@pytest.mark.parametrize("rank", [0, 1, 8])
def test_whitening_in_axes_found_before_is_exact_on_their_batch_and_finite_on_a_collapsed_one(rank):
    pair = torch.randn(64, 16, generator=seeded()) * 0.6 ** torch.arange(8).repeat(2)
    exact = Agreement.of(pair, 1e-4)
    kept = Agreement.of(pair, 1e-4, axes=exact.axes.float())
    torch.testing.assert_close(kept.gradient(), exact.gradient().float(), atol=1e-5, rtol=1e-3)
    collapsed = pair[:, :rank] @ torch.randn(rank, 16, generator=seeded(1))
    assert Agreement.of(collapsed, 1e-12, axes=kept.axes).gradient().isfinite().all()


def test_the_heads_size_does_not_grow_with_the_image():
    small, large = (build(IMAGES.model_copy(update={"size": (side, side)})) for side in (16, 70))
    large.load_state_dict(small.weights())
    assert large.embedder()(torch.rand(2, 1, 70, 70))[0].shape == (2, 3)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.encoder=resnet18", "Set it to convnet"),
        ("train.batch_size=8", "8 samples cannot whiten"),
        ("spectral.embed_timestep=990", "never trained on"),
        ("spectral.train_timesteps=[9, 1]", "lower value comes first"),
        ("spectral.timesteps=[1000]", "spectral.timesteps"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(setting, message):
    with pytest.raises(InputError, match=message):
        build_objective(load_config("spectral", [setting]), IMAGES)


@pytest.mark.device
def test_it_learns_the_gaussians_closed_form_eigenvalues_at_every_noise_level():
    variances, generator, device = 40 * 0.7 ** torch.arange(20), seeded(), choose_device("auto")
    objective = build(VECTORS, depth=1, train_timesteps=(450, 640), embed_timestep=540, chunk=512)

    def draw(count):
        return (torch.randn(count, 20, generator=generator) * variances.sqrt())[:, :, None, None]

    @torch.no_grad()
    def error(alpha_bar):
        x, embedder = draw(40_000), objective.embedder()
        views = diffuse(x, torch.randn(2, *x.shape, generator=generator), alpha_bar, embedder.normalise)
        a, b = (embedder.embed_noisy(view, alpha_bar).double() for view in views)
        whitening = ridge_whitening(Moments.of(a).covariance(), 0)
        learned = np.sort(np.corrcoef((a @ whitening).T, (b @ whitening).T).diagonal(3))[::-1]
        # At these levels the largest product, λ₁², is below λ₃.
        true = (alpha_bar * variances / (alpha_bar * variances + 1 - alpha_bar))[:3].numpy()
        return abs(learned - true).max()

    assert error(0.05) > 0.1
    optimizer = torch.optim.Adam(objective.to(device).parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)
    for step in range(300):
        optimizer.zero_grad()
        objective.backward(batch_of(draw(512)).to(device), generator, nullcontext)
        optimizer.step()
        schedule.step()
        objective.after_step(step, 300)
    objective.cpu()
    assert max(map(error, (0.02, 0.05, 0.1))) < 0.02
