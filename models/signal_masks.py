"""Which stretches of a signal are hidden from the context, drawn for a whole batch at once."""

import torch
from torch import Generator, Tensor

from jepaflow.configs.errors import InputError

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
