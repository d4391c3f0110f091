import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from jepaflow.models.encoders.convnet import HalvingConv


@given(count=st.integers(1, 3), channels=st.integers(1, 3), height=st.integers(1, 6), width=st.integers(1, 6))
def test_training_gives_a_convolutions_output_and_gradients(count, channels, height, width):
    torch.manual_seed(0)
    layer, x = HalvingConv(channels, 2), torch.randn(count, channels, height, width, requires_grad=True)
    ours, theirs = layer(x), functional.conv2d(x, layer.weight, None, 2, 1)
    torch.testing.assert_close(ours, theirs)
    upstream = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(out, [x, layer.weight], upstream) for out in (ours, theirs)))
