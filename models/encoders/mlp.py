"""A multilayer perceptron over the flattened sample."""

import math

from torch import Tensor, nn

from jepaflow.configs.model import ModelConfig
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.inputs import InputSpec


class Mlp(Encoder):
    tokens = 1

    def __init__(self, config: ModelConfig, spec: InputSpec, activation: type[nn.Module] = nn.ReLU) -> None:
        super().__init__()
        self.width = config.width
        inputs = [math.prod(spec.shape)] + [config.width] * (config.depth - 1)
        self.layers = nn.Sequential(*(part for size in inputs for part in (nn.Linear(size, self.width), activation())))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x.flatten(1))[:, None]
