"""φ(x_t, t): a convnet that is told how noisy its input is."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from jepaflow.configs.schema import Config
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.convnet import NARROWEST_LAYER
from jepaflow.models.inputs import InputSpec

TIME_FREQUENCIES = 4
# The head reads a map of at most this side, so that its size does not grow with the input's.
LARGEST_MAP = 4


class TimeConditionedConvNet(Encoder):
    """Stride-2 convolutions and a two-layer head, each layer scaled and shifted by time (FiLM, Perez et al., 2018).

    Nothing is normalised: BatchNorm would tie a sample's features to its chunk, and to the t of its batch.
    Time enters as ᾱ, so the weights mean the same under any schedule. The K outputs are one token.
    """

    def __init__(self, config: Config, spec: InputSpec, alpha_bar: float) -> None:
        super().__init__()
        model, hidden = config.model, config.model.projector[0]
        widths = [max(NARROWEST_LAYER, model.width >> remaining) for remaining in reversed(range(model.depth))]
        pairs = zip([len(spec.channels), *widths], widths, strict=False)
        self.convolutions = nn.ModuleList(nn.Conv2d(before, after, 3, 2, 1) for before, after in pairs)
        height, width = (min(LARGEST_MAP, math.ceil(side / 2**model.depth)) for side in spec.size)
        large = max(spec.size) > LARGEST_MAP * 2**model.depth
        self.pool = nn.AdaptiveAvgPool2d((height, width)) if large else nn.Identity()
        self.hidden = nn.Linear(widths[-1] * height * width, hidden)
        self.films = nn.ModuleList(
            nn.Linear(2 * TIME_FREQUENCIES, 2 * width, bias=False) for width in [*widths, hidden]
        )
        # Centring removes a bias, so one here would never get a gradient.
        self.head = nn.Linear(hidden, config.spectral.outputs, bias=False)
        for layer in [*self.convolutions, self.hidden]:
            nn.init.kaiming_normal_(layer.get_parameter("weight"))
        for film in self.films:
            nn.init.zeros_(film.get_parameter("weight"))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.width, self.tokens, self.alpha_bar = config.spectral.outputs, 1, alpha_bar

    def at(self, x: Tensor, alpha_bar: float) -> Tensor:
        """Standardised x_t [B, C, H, W] → [B, K]."""
        angles = math.acos(math.sqrt(alpha_bar)) * torch.arange(1, TIME_FREQUENCIES + 1, device=x.device, dtype=x.dtype)
        time = torch.cat([angles.sin(), angles.cos()])
        *films, last_film = (film(time) for film in self.films)
        for convolution, film in zip(self.convolutions, films, strict=True):
            x = _modulated(convolution(x), film)
        return self.head(_modulated(self.hidden(self.pool(x).flatten(1)), last_film))

    def forward(self, x: Tensor) -> Tensor:
        """A clean sample is embedded as the mean of its x_t at the embedding timestep."""
        return self.at(math.sqrt(self.alpha_bar) * x, self.alpha_bar)[:, None]


def _modulated(x: Tensor, film: Tensor) -> Tensor:
    scale, shift = film.view(2, -1, *[1] * (x.ndim - 2))
    return functional.silu(torch.addcmul(shift, x, 1 + scale))


class TimeConditionedEmbedder(Embedder):
    encoder: TimeConditionedConvNet

    def embed_noisy(self, x: Tensor, alpha_bar: float) -> Tensor:
        return self.encoder.at(self.normalise(x), alpha_bar)
