import numpy as np
import pytest
import torch

from jepaflow.configs.loading import load_config
from jepaflow.configs.model import ModelConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.models.encoders.registry import build_encoder
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.lejepa import lejepa_outcome, sigreg
from jepaflow.models.objectives.registry import build_objective


def spec(side):
    return InputSpec(kind="image", channels=("r", "g", "b"), size=(side, side), mean=(0.5,) * 3, std=(0.2,) * 3)


def seeded():
    return torch.Generator().manual_seed(0)


def test_sigreg_is_the_epps_pulley_statistic():
    sample = np.random.default_rng(0).exponential(size=50)
    t = np.linspace(0, 3, 17)
    gap = np.abs(np.exp(1j * np.outer(sample, t)).mean(0) - np.exp(-(t**2) / 2)) ** 2
    expected = 50 * 2 * np.trapezoid(gap * np.exp(-(t**2) / 2), t)
    # In one dimension every unit direction is ±1, and the statistic is even.
    assert sigreg(torch.tensor(sample)[:, None], 5, seeded()).item() == pytest.approx(expected, rel=1e-4)


def test_sigreg_is_small_only_for_an_isotropic_gaussian():
    gaussian = torch.randn(512, 16, generator=seeded())
    assert sigreg(gaussian, 64, seeded()) < 2
    for other in (torch.zeros(512, 16), gaussian[:, :1].expand(-1, 16), 3 * gaussian, gaussian + 1):
        assert sigreg(other, 64, seeded()) > 20


def test_the_lejepa_loss_weighs_its_two_terms():
    projections = torch.tensor([[[1.0], [0.0]], [[3.0], [0.0]]])
    outcome = lejepa_outcome(projections, projections[0], ModelConfig(sigreg_weight=0.25), seeded())
    assert outcome.terms["invariance"].item() == 0.5
    assert outcome.loss.item() == pytest.approx(0.75 * 0.5 + 0.25 * outcome.terms["sigreg"].item())


@pytest.mark.parametrize("side", [28, 72])
@pytest.mark.parametrize("name", ["convnet", "resnet18", "vit"])
def test_an_encoder_gives_the_tokens_that_it_declares(name, side):
    encoder = build_encoder(ModelConfig(encoder=name, width=24, depth=2), spec(side))
    assert encoder(torch.rand(2, 3, side, side)).shape == (2, encoder.tokens, encoder.width)


def test_resnet18_has_the_published_size():
    encoder = build_encoder(ModelConfig(encoder="resnet18"), spec(224))
    assert sum(parameter.numel() for parameter in encoder.parameters()) == 11_176_512


def test_a_convolutional_stem_needs_a_patch_that_halving_reaches():
    with pytest.raises(InputError, match=r"model\.patch of 2, 4, 8"):
        build_encoder(ModelConfig(encoder="vit", stem="conv", patch=7), spec(28))


@pytest.mark.parametrize("stem", ["linear", "conv"])
def test_a_hidden_patch_cannot_reach_the_context(stem):
    encoder = build_encoder(ModelConfig(encoder="vit", width=24, depth=2, stem=stem), spec(16))
    image, visible = torch.rand(1, 3, 16, 16), torch.arange(1, 16)[None]
    changed = image.clone()
    changed[..., :4, :4] = 9
    assert torch.equal(encoder(image, visible), encoder(changed, visible))
    assert not torch.equal(encoder(image), encoder(changed))


def test_the_ijepa_target_follows_the_context_on_its_schedule():
    objective = build_objective(load_config("ijepa", ["model.depth=1", "model.ema=[0.5, 1.0]"]), spec(32))
    target = objective.target.encoder.patches.bias
    before = target.clone()
    with torch.no_grad():
        objective.context.patches.bias += 1
    assert objective.after_step(50, 100) == 0.75
    torch.testing.assert_close(target, before + 0.25)
