"""One encoder for each of a window's signals, side by side."""

import torch
from torch import Tensor

from jepaflow.configs.model import ModelConfig
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.registry import build_encoder
from jepaflow.models.inputs import InputSpec


def _alone(config: ModelConfig, spec: InputSpec, channel: str) -> Embedder:
    index = spec.channels.index(channel)
    own = spec.model_copy(update={"channels": (channel,), "mean": (spec.mean[index],), "std": (spec.std[index],)})
    return Embedder(own, build_encoder(config, own), config.pooling)


class SignalPair(Encoder):
    """[B, 2, L] → [B, T, 2·D], the ECG's half first. Neither half sees the other's signal, so each works alone."""

    def __init__(self, config: ModelConfig, spec: InputSpec) -> None:
        super().__init__()
        self.ecg = _alone(config, spec, "ecg")
        self.ppg = _alone(config, spec, "ppg")
        self.width, self.tokens = 2 * self.ecg.encoder.width, self.ecg.encoder.tokens

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.ecg(x[:, :1])[1], self.ppg(x[:, 1:])[1]], -1)
