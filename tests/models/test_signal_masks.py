import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.model import ModelConfig
from jepaflow.models.encoders.registry import build_encoder
from jepaflow.models.inputs import InputSpec
from jepaflow.models.masks import SpanMasks


def seeded():
    return torch.Generator().manual_seed(0)


@given(st.integers(2, 80), st.floats(0.5, 60), st.floats(0.001, 0.999))
def test_every_token_is_either_visible_or_hidden_and_neither_part_is_empty(tokens, seconds, ratio):
    visible, hidden = SpanMasks(tokens, seconds, ratio).draw(3, seeded())
    assert visible.numel() and hidden.numel() and abs(hidden.shape[1] - ratio * tokens) < 1
    assert torch.cat([visible, hidden], 1).sort().values.tolist() == [list(range(tokens))] * 3


def test_tokens_are_hidden_equally_often_and_in_spans():
    _, hidden = SpanMasks(30, 8, 0.5).draw(4000, seeded())
    mask = torch.zeros(4000, 30).scatter_(1, hidden, 1.0)
    assert mask.mean(0).tolist() == pytest.approx([0.5] * 30, abs=0.03)
    assert (mask != mask.roll(1, 1)).sum(1).max() <= 8


@pytest.mark.parametrize(("encoder", "hidden_samples"), [("convnet", slice(24, 56)), ("vit", slice(32, 64))])
def test_an_encoder_sees_all_but_the_hidden_samples(encoder, hidden_samples):
    spec = InputSpec(kind="signal", channels=("ecg",), size=(96,), mean=(0,), std=(1,), rate=50)
    network = build_encoder(ModelConfig(encoder=encoder, width=24, depth=3, patch=16), spec).eval()
    x = torch.randn(8, 1, 96, generator=seeded(), requires_grad=True)
    tokens = network(x, torch.tensor([0, 1, 4, 5]).expand(8, -1))
    (tokens * torch.randn(tokens.shape, generator=seeded())).sum().backward()
    assert (x.grad.abs().sum((0, 1)) == 0).nonzero().flatten().tolist() == list(range(96))[hidden_samples]
