"""Pre-norm transformer blocks with fused attention, and fixed positions for them."""

import torch
from torch import Tensor, nn
from torch.nn import functional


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
