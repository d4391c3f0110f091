"""What every encoder offers."""

from torch import Tensor, nn


class Encoder(nn.Module):
    """Built from (ModelConfig, InputSpec). Maps normalised input [B, C, *size] to [B, tokens, width]."""

    width: int
    tokens: int
    takes_any_size = False
    # Set by an encoder that has a pooling of its own, and so defines `embed`.
    features: int | None = None

    def embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For `model.pooling: published`: embeddings [B, features], and the tokens."""
        raise NotImplementedError

    def include_frozen(self) -> None:
        """For serving and export: make any frozen weights a part of this module, in place of their cache."""
