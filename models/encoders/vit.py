"""A patch transformer (Dosovitskiy et al., 2021) over images or signals, without a class token."""

import math

from torch import Tensor, nn
from torch.nn import functional

from jepaflow.configs.model import ModelConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.convnet import halving_layers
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
        self.patch, self.overlapping = config.patch, config.stem == "conv"
        if self.overlapping:
            self.patches: nn.Module = _convolutional_stem(config, spec)
        else:
            convolution = nn.Conv2d if len(spec.size) == 2 else nn.Conv1d
            self.patches = convolution(len(spec.channels), config.width, config.patch, config.patch)
        self.register_buffer("positions", grid_positions(self.grid, config.width), persistent=False)
        self.blocks = transformer(config.width, config.depth, config.heads)

    def forward(self, x: Tensor, visible: Tensor | None = None) -> Tensor:
        """With `visible` [B, K], only those patches are seen, and K tokens come back."""
        if visible is not None and self.overlapping:
            x = self._blank_hidden(x, visible)
        tokens = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        return self.blocks(tokens if visible is None else take(tokens, visible))

    def _blank_hidden(self, x: Tensor, visible: Tensor) -> Tensor:
        """A convolutional stem looks past a patch's edges, where it must not find what is to be predicted."""
        shown = x.new_zeros(len(x), self.tokens).scatter_(1, visible, 1.0).view(-1, 1, *self.grid)
        return x * functional.interpolate(shown, scale_factor=self.patch)


def _convolutional_stem(config: ModelConfig, spec: InputSpec) -> nn.Sequential:
    """Xiao et al., 2021. GroupNorm, since an EMA target has no use for another network's batch statistics."""
    depth = config.patch.bit_length() - 1
    if len(spec.size) != 2 or not depth or config.patch != 2**depth:
        raise InputError("model.stem: conv needs images, and a model.patch of 2, 4, 8, 16 or 32. Change either.")
    return halving_layers(len(spec.channels), config.width, depth, "group")
