"""A 3×3 convolution of stride 2 that trains faster on a CPU."""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional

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
