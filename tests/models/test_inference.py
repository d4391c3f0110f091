import torch
from torch import nn

from jepaflow.models.inference import MIN_PRODUCTS, inference


def test_large_and_small_linear_layers_give_what_torch_gives():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 512, bias=False), nn.Linear(512, 3))
    x = torch.randn(40, 4, 256).transpose(0, 1)
    assert x.numel() * 512 >= MIN_PRODUCTS
    with inference():
        found = network(x)
    assert not found.requires_grad
    torch.testing.assert_close(found, network(x), atol=1e-5, rtol=1e-4)
