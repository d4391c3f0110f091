"""A convnet along the frequency axis of signals' slow rhythms: breathing, heartbeats and steps."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from jepaflow.configs.model import ModelConfig
from jepaflow.models.channel_groups import channel_groups
from jepaflow.models.encoders.convnet import norm_2d
from jepaflow.models.inputs import InputSpec

# Lines from 15 to 375 a minute, twice as close as a frame resolves. Longer windows average their frames (Welch).
HERTZ = torch.arange(4, 100) / 16
FRAME_SECONDS = 8
MIN_RATE = 25  # averaging down to this keeps the highest line, and bounds the size of the transform
FLOOR = 1e-2  # of amplitudes, where a window's own is 1
# (channels, kernel, stride)
LAYERS = ((16, 5, 1), (32, 7, 2), (32, 7, 1), (32, 7, 1))


class SpectrumNet(nn.Module):
    """[B, C, L] → [B, width]. Groups meet line by line, so a peak that the accelerometer has too can be discounted."""

    waves: Tensor
    shares: Tensor

    def __init__(self, config: ModelConfig, spec: InputSpec) -> None:
        super().__init__()
        assert spec.rate
        self.width, self.step = config.width, max(1, min(int(spec.rate / MIN_RATE), spec.size[0]))
        rate = spec.rate / self.step
        frame = min(spec.size[0] // self.step, round(FRAME_SECONDS * rate))
        angles = 2 * math.pi * HERTZ[:, None] * torch.arange(frame) / rate
        self.register_buffer("waves", torch.cat([angles.cos(), angles.sin()])[:, None] * 2 / frame, persistent=False)
        groups = channel_groups(spec.channels).values()
        shares = [[(place in places) / len(places) for place in range(len(spec.channels))] for places in groups]
        self.register_buffer("shares", torch.tensor(shares), persistent=False)
        layers: list[nn.Module] = []
        before, lines = 2 * len(groups), len(HERTZ)
        for after, kernel, stride in LAYERS:
            convolution = nn.Conv2d(before, after, (1, kernel), (1, stride), (0, kernel // 2), bias=False)
            layers += [convolution, norm_2d(config.norm, after), nn.ReLU(True)]
            before, lines = after, lines // stride
        self.layers = nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        norm = nn.BatchNorm1d(config.width) if config.norm == "batch" else nn.LayerNorm(config.width)
        self.summary = nn.Sequential(
            nn.Flatten(), nn.Linear(before * lines, config.width, bias=False), norm, nn.ReLU(True)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.summary(self.layers(self.amplitudes(x)[:, :, None]))

    def amplitudes(self, x: Tensor) -> Tensor:
        """[B, 2 · groups, lines]: each group's, and their logarithms. Both are 0 where it is absent."""
        with torch.autocast(x.device.type, enabled=False):
            slow = functional.avg_pool1d(x.float(), self.step).flatten(0, 1)[:, None]
            parts = functional.conv1d(slow, self.waves, stride=max(1, self.waves.shape[-1] // 2))
            power = parts.square().mean(-1).view(-1, x.shape[1], 2, len(HERTZ)).sum(2)
            amplitudes = (self.shares @ power).sqrt()
            return torch.cat([amplitudes, (amplitudes / FLOOR).log1p() / 4], 1)
