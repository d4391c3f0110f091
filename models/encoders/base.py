"""What every encoder offers."""

from torch import nn


class Encoder(nn.Module):
    """Built from (ModelConfig, InputSpec). Maps normalised input [B, C, *size] to [B, tokens, width]."""

    width: int
    tokens: int
    takes_any_size = False
