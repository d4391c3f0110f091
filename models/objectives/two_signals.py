"""What the objectives over ECG and PPG have in common: an encoder for each signal, and their views."""

import torch
from torch import Generator, Tensor, nn

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import listed
from jepaflow.models.augmentations import draw_speeds, signal_view
from jepaflow.models.batch import Batch
from jepaflow.models.channel_groups import ECG_AND_PPG
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.pair import SignalPair
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective
from jepaflow.models.objectives.lejepa import build_projector
from jepaflow.models.statistics.distributed import shared

SIGNALS = ECG_AND_PPG


class TwoSignals(Objective):
    input_kind = "signal"

    def __init__(self, config: Config, spec: InputSpec) -> None:
        super().__init__()
        if spec.channels != SIGNALS or spec.rate is None or config.data.signals.incomplete == "keep":
            raise InputError(
                f"model.objective: {config.model.objective} needs one ECG and one PPG in every window, and the "
                f"channels are {listed(spec.channels, 8)}, or some of them. Start from the preset `signals`."
            )
        self.config, self.rate, self.seconds = config, spec.rate, spec.size[0] / spec.rate
        # Each half of the pair normalises its own signal.
        untouched = spec.model_copy(update={"mean": (0.0, 0.0), "std": (1.0, 1.0)})
        self.backbone = Embedder(untouched, SignalPair(config.model, spec), config.model.pooling)

    @property
    def pair(self) -> SignalPair:
        assert isinstance(self.backbone.encoder, SignalPair)
        return self.backbone.encoder

    def windows(self, batch: Batch, generator: Generator, *, aligned: bool) -> tuple[Tensor, Tensor]:
        """What a step learns from, [B, 2, L], and each window's speed [B, 1]."""
        speed = draw_speeds(len(batch), self.config.views, generator)
        return signal_view(batch.x, speed, self.config.views, self.rate, generator, aligned=aligned), speed

    def views(self, batch: Batch, generator: Generator) -> Tensor:
        # At their own speed: another heart rate is not the same thing.
        copies = batch.x.repeat(self.config.views.count, 1, 1)
        views = signal_view(copies, torch.ones(()), self.config.views, self.rate, generator, aligned=True)
        return views.unflatten(0, (-1, len(batch)))

    def embedders(self) -> dict[str, Embedder]:
        return {"both": self.backbone, "ecg": self.pair.ecg, "ppg": self.pair.ppg}


class ProjectedSignals(TwoSignals):
    """For objectives that compare whole windows, in a space that each signal has its own projector into."""

    def __init__(self, config: Config, spec: InputSpec) -> None:
        super().__init__(config, spec)
        self.projectors = nn.ModuleDict(
            {name: build_projector(self.pair.ecg.features, config.model) for name in SIGNALS}
        )

    def project(self, batch: Batch, generator: Generator) -> tuple[Tensor, Tensor]:
        """The projections [2, B, D], the ECG's first, and the backbone's features [B, F]."""
        # In evaluation too: these losses judge a batch's spread, and unstretched, a few subjects have few heart rates.
        windows, _ = self.windows(batch, generator, aligned=False)
        features, *pooled = shared(self._pooled, windows)
        halves = zip(self.projectors.values(), pooled, strict=True)
        return torch.stack([projector(half) for projector, half in halves]).float(), features

    def _pooled(self, windows: Tensor) -> tuple[Tensor, ...]:
        features, tokens = self.backbone(windows)
        return features, *map(self.backbone.pool, tokens.chunk(2, -1))
