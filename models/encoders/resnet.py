"""ResNet-18 (He et al., 2016)."""

import math

import torch
from torch import Tensor, nn

from jepaflow.configs.model import ModelConfig
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.convnet import map_to_tokens, norm_2d
from jepaflow.models.inputs import InputSpec

# Up to this side the ImageNet stem, which quarters the size at once, would leave too little for the four stages.
LARGEST_SMALL_IMAGE = 64


class Residual(nn.Module):
    def __init__(self, before: int, after: int, norm: str) -> None:
        super().__init__()
        stride = 1 if before == after else 2
        self.branch = nn.Sequential(
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            norm_2d(norm, after),
            nn.ReLU(True),
            nn.Conv2d(after, after, 3, 1, 1, bias=False),
            norm_2d(norm, after),
        )
        projection = [nn.Conv2d(before, after, 1, stride, bias=False), norm_2d(norm, after)] if stride > 1 else []
        self.shortcut = nn.Sequential(*projection)
        self.activation = nn.ReLU(True)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.branch(x) + self.shortcut(x))


class ResNet18(Encoder):
    takes_any_size = True

    def __init__(self, config: ModelConfig, spec: InputSpec) -> None:
        super().__init__()
        small = max(spec.size) <= LARGEST_SMALL_IMAGE
        kernel, stride = (3, 1) if small else (7, 2)
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.layers = nn.Sequential(
            nn.Conv2d(len(spec.channels), widths[0], kernel, stride, kernel // 2, bias=False),
            norm_2d(config.norm, widths[0]),
            nn.ReLU(True),
            nn.Identity() if small else nn.MaxPool2d(3, 2, 1),
            *(Residual(widths[index], after, config.norm) for index, after in enumerate(widths[1:])),
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.width = widths[-1]
        self.tokens = math.prod(math.ceil(side / (8 if small else 32)) for side in spec.size)

    def forward(self, x: Tensor) -> Tensor:
        return map_to_tokens(self.layers(x))
