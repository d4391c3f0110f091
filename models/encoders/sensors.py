"""An encoder for each group of channels, read at several depths, and two networks over those that are present."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from jepaflow.configs.model import ModelConfig
from jepaflow.models.channel_groups import channel_groups, with_channels
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.convnet1d import ConvNet1d
from jepaflow.models.encoders.registry import build_encoder
from jepaflow.models.encoders.spectrum import SpectrumNet
from jepaflow.models.inputs import InputSpec

EARLIER_LAYERS = 3
MIN_VARIANCE = 1e-5  # a square root's gradient is infinite at 0


def is_present(x: Tensor) -> Tensor:
    """[..., C, L] → [...]. An absent channel is all zeros."""
    return x.abs().amax((-2, -1)) > 0


def _followed_by(tokens: Tensor, *features: Tensor) -> Tensor:
    return torch.cat([tokens, *(part[:, None].expand(-1, tokens.shape[1], -1) for part in features)], -1)


class SeveralDepths(Encoder):
    """A convnet's tokens, each followed by the mean and spread over time of the layers before the last.

    Training makes the last layer ignore noise and the shape of a beat. The earlier ones still tell of them.
    """

    def __init__(self, network: ConvNet1d) -> None:
        super().__init__()
        self.network, self.tokens = network, network.tokens
        self.width = network.width + 2 * sum(network.widths[:-1][-EARLIER_LAYERS:])

    def forward(self, x: Tensor) -> Tensor:
        *earlier, last = self.network.each_layer(x)
        tokens = self.network.with_summary(last)
        pooled = []
        for layer in earlier[-EARLIER_LAYERS:]:
            mean = layer.mean(1)
            pooled += [mean, ((layer - mean[:, None]).square().mean(1) + MIN_VARIANCE).sqrt()]
        return _followed_by(tokens, *pooled)


class Sensors(Encoder):
    """[B, C, L] → [B, T, D]: each group's tokens, 0 where it is absent, then the joint and spectral features."""

    def __init__(self, config: ModelConfig, spec: InputSpec) -> None:
        super().__init__()
        self.places = channel_groups(spec.channels)
        self.groups = [_embedder(config, spec_of(spec, places)) for places in self.places.values()]
        self.own = nn.ModuleList(self.groups)
        norm = nn.BatchNorm1d if config.norm == "batch" else nn.LayerNorm
        # Normalised for each group, so that no statistic depends on which others a site has.
        self.to_joint = nn.ModuleList(
            nn.Sequential(nn.Linear(group.features, config.width, bias=False), norm(config.width))
            for group in self.groups
        )
        self.joint = nn.Sequential(nn.ReLU(), nn.Linear(config.width, config.width), nn.ReLU())
        self.spectrum = SpectrumNet(config, spec)
        self.tokens = self.groups[0].encoder.tokens
        self.width = sum(group.encoder.width for group in self.groups) + 2 * config.width

    def forward(self, x: Tensor) -> Tensor:
        tokens, shares, present = [], [], []
        for places, group, to_joint in zip(self.places.values(), self.groups, self.to_joint, strict=True):
            own = x[:, places[0] : places[-1] + 1]
            features, own_tokens = group(own)
            present.append(is_present(own).to(features.dtype))
            tokens.append(own_tokens * present[-1][:, None, None])
            shares.append(to_joint(features))
        joint = self.fuse(torch.stack(shares, -2), torch.stack(present, -1))
        return _followed_by(torch.cat(tokens, -1), joint, self.spectrum(x))

    def fuse(self, shares: Tensor, present: Tensor) -> Tensor:
        """Each group's `to_joint` [..., groups, D], and 1 where it counts [..., groups] → [..., D]."""
        return self.joint((shares * present[..., None]).sum(-2) / present.sum(-1, keepdim=True).clamp(min=1).sqrt())


class OneGroup(Encoder):
    """A group's own tokens, and the spectrum's features with every other group absent."""

    def __init__(self, sensors: Sensors, index: int) -> None:
        super().__init__()
        self.own, self.spectrum = sensors.groups[index].encoder, sensors.spectrum
        places = list(sensors.places.values())
        self.absent = places[index][0], places[-1][-1] - places[index][-1]
        self.tokens, self.width = self.own.tokens, self.own.width + self.spectrum.width

    def forward(self, x: Tensor) -> Tensor:
        return _followed_by(self.own(x), self.spectrum(functional.pad(x, (0, 0, *self.absent))))


def spec_of(spec: InputSpec, places: list[int]) -> InputSpec:
    return with_channels(spec, tuple(spec.channels[place] for place in places))


def _embedder(config: ModelConfig, spec: InputSpec) -> Embedder:
    network = build_encoder(config, spec)
    return Embedder(spec, SeveralDepths(network) if isinstance(network, ConvNet1d) else network, config.pooling)
