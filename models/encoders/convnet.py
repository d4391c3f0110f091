"""A small convnet: each layer halves the size and doubles the channels."""

import math

import torch
from torch import Tensor, nn

from jepaflow.configs.model import ModelConfig
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.halving import HalvingConv
from jepaflow.models.inputs import InputSpec

NARROWEST_LAYER = 8
NORM_GROUPS = 8


def norm_2d(kind: str, channels: int) -> nn.Module:
    return nn.BatchNorm2d(channels) if kind == "batch" else nn.GroupNorm(math.gcd(NORM_GROUPS, channels), channels)


def map_to_tokens(feature_map: Tensor) -> Tensor:
    """[B, D, H, W] → [B, H·W, D]"""
    return feature_map.permute(0, 2, 3, 1).flatten(1, 2)


def halving_layers(channels: int, width: int, depth: int, norm: str) -> nn.Sequential:
    layers: list[nn.Module] = []
    for remaining in reversed(range(depth)):
        after = max(NARROWEST_LAYER, width >> remaining)
        layers += [HalvingConv(channels, after), norm_2d(norm, after), nn.ReLU(True)]
        channels = after
    # channels_last is 1.2 to 1.35 times faster on a CPU, and the kernels' layout decides the activations'.
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class ConvNet(Encoder):
    takes_any_size = True

    def __init__(self, config: ModelConfig, spec: InputSpec) -> None:
        super().__init__()
        self.layers = halving_layers(len(spec.channels), config.width, config.depth, config.norm)
        self.width = config.width
        self.tokens = math.prod(math.ceil(side / 2**config.depth) for side in spec.size)

    def forward(self, x: Tensor) -> Tensor:
        return map_to_tokens(self.layers(x))
