"""A residual network that is small enough for the drill."""

import math

from torch import Tensor, nn

from jepaflow.configs.model import ModelConfig
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.convnet import map_to_tokens, norm_2d
from jepaflow.models.encoders.resnet import Residual
from jepaflow.models.inputs import InputSpec


class SmallResNet(Encoder):
    def __init__(self, config: ModelConfig, spec: InputSpec) -> None:
        super().__init__()
        self.width, half = config.width, config.width // 2
        self.tokens = math.prod(math.ceil(side / 4) for side in spec.size)
        stem = nn.Conv2d(len(spec.channels), half, 3, 2, 1, bias=False), norm_2d(config.norm, half), nn.ReLU()
        self.layers = nn.Sequential(
            *stem, Residual(half, self.width, config.norm), Residual(self.width, self.width, config.norm)
        )

    def forward(self, x: Tensor) -> Tensor:
        return map_to_tokens(self.layers(x))
