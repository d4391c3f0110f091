"""A small convnet: each layer halves the size and doubles the channels."""

import functools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from jepaflow.configs.model import ModelConfig
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.inputs import InputSpec

# Up to this many output cells, oneDNN's backward pass takes twice as long as two plain matrix products.
SMALL_MAP = 4


class HalvingConv(nn.Conv2d):
    def __init__(self, before: int, after: int) -> None:
        super().__init__(before, after, 3, 2, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and x.is_cpu) or torch.compiler.is_compiling():
            return super().forward(x)
        count, _, height, width = x.shape
        rows, columns = (height + 1) // 2, (width + 1) // 2
        if rows * columns > SMALL_MAP:
            return super().forward(x)
        cells = functional.pad(x.permute(0, 2, 3, 1).flatten(1, 2), (0, 0, 0, 1))
        windows = cells.flatten(0, 1).index_select(0, _window_cells(count, height, width))
        output = windows.view(count, rows, columns, -1) @ self.weight.permute(0, 2, 3, 1).flatten(1).T
        return output.permute(0, 3, 1, 2)


@functools.lru_cache(64)
@torch.inference_mode(False)
def _window_cells(count: int, height: int, width: int) -> Tensor:
    """The nine cells under each output. Every sample's map is followed by one cell of zeros, for the padding."""
    zeros = height * width
    numbered = functional.pad(torch.arange(zeros).view(height, width), (1, 1, 1, 1), value=zeros)
    return (torch.arange(count)[:, None] * (zeros + 1) + numbered.unfold(0, 3, 2).unfold(1, 3, 2).flatten()).flatten()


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
