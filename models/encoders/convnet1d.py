"""A small convnet over signals: the first layer quarters the length, each further one halves it."""

import math

import torch
from torch import Tensor, nn

from jepaflow.configs.model import ModelConfig
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.convnet import NARROWEST_LAYER, map_to_tokens, norm_2d
from jepaflow.models.encoders.vit import take
from jepaflow.models.inputs import InputSpec

# (kernel, stride). At 125 Hz the first kernel spans a QRS complex, and a token of five layers sees 3 s: several beats.
FIRST_LAYER = (15, 4)
LATER_LAYERS = (7, 2)


class ConvNet1d(Encoder):
    def __init__(self, config: ModelConfig, spec: InputSpec) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        before, self.stride = len(spec.channels), 1
        self.widths: list[int] = []
        for remaining in reversed(range(config.depth)):
            after = max(NARROWEST_LAYER, config.width >> remaining)
            kernel, stride = LATER_LAYERS if layers else FIRST_LAYER
            convolution = nn.Conv2d(before, after, (1, kernel), (1, stride), (0, kernel // 2), bias=False)
            layers += [convolution, norm_2d(config.norm, after), nn.ReLU(True)]
            before, self.stride = after, self.stride * stride
            self.widths.append(after)
        # A signal goes through as an image one row high, since only 2-D kernels have the faster channels_last layout.
        self.layers = nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.width, self.tokens = before, math.ceil(spec.size[0] / self.stride)
        # Every token also gets a summary of the whole window. Without a layer after the average, an embedding is a
        # plain sum of local features, and a linear probe of the heart rate errs by a quarter more.
        norm = nn.BatchNorm1d(before) if config.norm == "batch" else nn.LayerNorm(before)
        self.summary = nn.Sequential(nn.Linear(before, before, bias=False), norm, nn.ReLU(True))

    def forward(self, x: Tensor, visible: Tensor | None = None) -> Tensor:
        """With `visible` [B, K], every sample nearer to another token is zeroed, and K tokens come back."""
        if visible is None:
            return self.with_summary(self.each_layer(x)[-1])
        nearest = (torch.arange(x.shape[-1], device=x.device) + self.stride // 2) // self.stride
        seen = x.new_zeros(len(x), self.tokens).scatter_(1, visible, 1.0)[:, nearest.clamp(max=self.tokens - 1)]
        return take(self(x * seen[:, None]), visible)

    def each_layer(self, x: Tensor) -> list[Tensor]:
        """[B, T, D] for each, the last one being the tokens before their summary."""
        outputs, x = [], x[:, :, None]
        for module in self.layers:
            x = module(x)
            if isinstance(module, nn.ReLU):
                outputs.append(map_to_tokens(x))
        return outputs

    def with_summary(self, tokens: Tensor) -> Tensor:
        return tokens + self.summary(tokens.mean(1))[:, None]
