"""A patch transformer (Dosovitskiy et al., 2021) over images or signals, without a class token."""

import math

from torch import Tensor, nn

from jepaflow.configs.errors import InputError
from jepaflow.configs.model import ModelConfig
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.transformer import grid_positions, take, transformer
from jepaflow.models.inputs import InputSpec


class VisionTransformer(Encoder):
    positions: Tensor

    def __init__(self, config: ModelConfig, spec: InputSpec) -> None:
        super().__init__()
        if any(side % config.patch for side in spec.size):
            size = "×".join(map(str, spec.size))
            raise InputError(f"model.patch: {config.patch} does not divide the input's size, {size}. Change either.")
        self.grid = tuple(side // config.patch for side in spec.size)
        self.width, self.tokens = config.width, math.prod(self.grid)
        convolution = nn.Conv2d if len(spec.size) == 2 else nn.Conv1d
        self.patches = convolution(len(spec.channels), config.width, config.patch, config.patch)
        self.register_buffer("positions", grid_positions(self.grid, config.width), persistent=False)
        self.blocks = transformer(config.width, config.depth, config.heads)

    def forward(self, x: Tensor, visible: Tensor | None = None) -> Tensor:
        """With `visible` [B, K], only those patches are seen, and K tokens come back."""
        tokens = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        return self.blocks(tokens if visible is None else take(tokens, visible))
