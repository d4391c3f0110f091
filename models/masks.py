"""What is hidden from a JEPA's context, drawn for a whole batch at once: blocks of an image, spans of a signal."""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from jepaflow.configs.model import ModelConfig
from jepaflow.configs.support.errors import InputError

# Below this many patches a side, a block of a fifth of the image is a single patch or a whole row.
SMALLEST_GRID = 4


@dataclass(frozen=True)
class Masks:
    """Patch indices: context [B, K] and targets [B, blocks, M]. No context patch is in its sample's targets."""

    context: Tensor
    targets: Tensor


class BlockMasks:
    """The blocks' shapes are drawn once a batch, so that tensors are dense; their places are drawn for each sample."""

    def __init__(self, grid: tuple[int, ...], config: ModelConfig) -> None:
        self.rows, self.columns = grid
        self.config = config
        patches = self.rows * self.columns
        if min(grid) < SMALLEST_GRID:
            raise InputError(
                f"model.patch: a grid of {self.rows}×{self.columns} patches is too small for I-JEPA's blocks. "
                f"Lower model.patch or raise data.image_size, to {SMALLEST_GRID} patches a side or more."
            )
        if config.target_blocks * max(1, int(config.target_scale[1] * patches)) >= patches:
            raise InputError(
                f"model.target_scale: {config.target_blocks} blocks of {config.target_scale[1]} could cover the whole "
                "image and leave no context. Lower it, or model.target_blocks."
            )

    def draw(self, count: int, generator: Generator) -> Masks:
        config, patches = self.config, self.rows * self.columns
        # Rounding must not let the blocks add up to the whole grid.
        most = (patches - 1) // config.target_blocks
        target_shape = self._shape(config.target_scale, config.target_aspect, most, generator)
        targets = self._place(target_shape, (count, config.target_blocks), generator)
        context_block = self._place(self._shape(config.context_scale, (1, 1), patches, generator), (count,), generator)

        # Rank patches: the context block's first, in random order, then the rest; the targets are never reached.
        rank = torch.zeros(count, patches).scatter_(1, context_block, 2.0).scatter_(1, targets.flatten(1), -2.0)
        # Dense tensors need one length. Cutting at random, not from the end, keeps the last patches in use.
        length = max(1, int((rank > 0).sum(1).min()))
        context = (rank + torch.rand(count, patches, generator=generator)).topk(length).indices
        return Masks(context, targets)

    def _shape(
        self, scale: tuple[float, float], aspect: tuple[float, float], most: int, generator: Generator
    ) -> tuple[int, int]:
        area = self.rows * self.columns * torch.empty(()).uniform_(*scale, generator=generator).item()
        ratio = torch.empty(()).uniform_(*aspect, generator=generator).item()
        height = max(1, min(round(math.sqrt(area * ratio)), self.rows, most))
        return height, max(1, min(round(math.sqrt(area / ratio)), self.columns, most // height))

    def _place(self, shape: tuple[int, int], count: tuple[int, ...], generator: Generator) -> Tensor:
        """[*count, height·width] indices of blocks at uniformly random places, the last row and column included."""
        height, width = shape
        top = torch.randint(self.rows - height + 1, (*count, 1, 1), generator=generator)
        left = torch.randint(self.columns - width + 1, (*count, 1, 1), generator=generator)
        return ((top + torch.arange(height)[:, None]) * self.columns + left + torch.arange(width)).flatten(-2)


# About one beat. A shorter gap could be filled in from its edges, with no notion of the rhythm.
SPAN_SECONDS = 1.0


class SpanMasks:
    """Hides the same number of tokens in every sample, so that tensors are dense, in spans at random places."""

    def __init__(self, tokens: int, seconds: float, ratio: float) -> None:
        if tokens < 2:
            raise InputError(
                "data.signals.window: the encoder makes one token of a window, so none can be hidden. "
                "Lengthen it, or lower model.depth (convnet) or model.patch (vit)."
            )
        self.tokens = tokens
        self.hidden = min(max(1, round(ratio * tokens)), tokens - 1)
        self.span = min(max(1, round(tokens * SPAN_SECONDS / seconds)), self.hidden)

    def draw(self, count: int, generator: Generator) -> tuple[Tensor, Tensor]:
        """The indices of the visible tokens [count, T − M] and of the hidden ones [count, M]."""
        # The spans tile a ring, turned at random, so that every token is hidden equally often.
        turn = torch.randint(self.tokens, (count, 1), generator=generator)
        spans = torch.arange(self.tokens) // self.span
        order = torch.rand(count, self.tokens, generator=generator)[:, spans].argsort(stable=True)
        order = (order + turn) % self.tokens
        return order[:, self.hidden :], order[:, : self.hidden]
