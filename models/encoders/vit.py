"""A patch transformer (Dosovitskiy et al., 2021) over images or signals, without a class token, and its blocks."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from jepaflow.configs.model import ModelConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.convnet import halving_layers
from jepaflow.models.inputs import InputSpec


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[...] → [..., width]: sines and cosines at geometrically spaced frequencies."""
    half = (width + 1) // 2
    angles = positions[..., None] * 10_000.0 ** -(torch.arange(half, device=positions.device) / half)
    return torch.cat([angles.sin(), angles.cos()], -1)[..., :width]


def grid_positions(grid: tuple[int, ...], width: int) -> Tensor:
    """[prod(grid), width]: each axis of the grid takes an equal part of the width."""
    axes = torch.meshgrid(*(torch.arange(side, dtype=torch.float32) for side in grid), indexing="ij")
    return torch.cat([sinusoids(axis.flatten(), -(-width // len(grid))) for axis in axes], -1)[:, :width]


def take(tokens: Tensor, index: Tensor) -> Tensor:
    """Rows `index` [B, K] of tokens [B, T, D] → [B, K, D]."""
    return tokens.gather(1, index[..., None].expand(-1, -1, tokens.shape[-1]))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.out(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def transformer(width: int, depth: int, heads: int) -> nn.Sequential:
    """[B, T, width] → the same, layer-normalised."""
    blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)), nn.LayerNorm(width))
    for module in blocks.modules():
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, std=0.02)
            nn.init.zeros_(module.bias)
    return blocks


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
