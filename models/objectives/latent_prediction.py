"""What the objectives that predict a signal's latents have in common: context encoders, EMA targets, a predictor."""

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from jepaflow.configs.model import ModelConfig
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.models.batch import Batch
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.vit import grid_positions, take, transformer
from jepaflow.models.inputs import InputSpec
from jepaflow.models.masks import SpanMasks
from jepaflow.models.objectives.ema import ema_momentum, follow, target_of
from jepaflow.models.objectives.two_signals import TwoSignals
from jepaflow.models.statistics.distributed import shared
from jepaflow.models.upload import upload


class SignalPredictor(nn.Module):
    """A narrow transformer over one signal's tokens and a query for each token that is asked for."""

    positions: Tensor
    queries: Tensor

    def __init__(self, tokens: int, width: int, config: ModelConfig) -> None:
        super().__init__()
        if config.pred_width % config.heads:
            raise InputError(f"model.pred_width: {config.pred_width} is not a multiple of model.heads. Change either.")
        self.narrow = nn.Linear(width, config.pred_width)
        self.register_buffer("positions", grid_positions((tokens,), config.pred_width), persistent=False)
        if config.query_mode == "learned":
            self.queries = nn.Parameter(self.positions.clone())
        else:
            self.register_buffer("queries", self.positions.clone(), persistent=False)
        self.blocks = transformer(config.pred_width, config.pred_depth, config.heads)
        self.widen = nn.Linear(config.pred_width, width)

    def forward(
        self, tokens: Tensor, known: Tensor | slice, asked: Tensor | slice, condition: Tensor | float = 0.0
    ) -> Tensor:
        """Tokens [B, K, D] at places `known` → latents [B, M, D] at places `asked`; `condition` joins each query."""
        queries = (self.queries[asked] + condition).expand(len(tokens), -1, -1)
        answers = self.blocks(torch.cat([self.narrow(tokens) + self.positions[known], queries], 1))
        return self.widen(answers[:, tokens.shape[1] :]).float()


class LatentPrediction(TwoSignals):
    """`context` is trained. The backbone follows it as the target, and is what users keep."""

    ema_modules = ("backbone",)

    def __init__(self, config: Config, spec: InputSpec) -> None:
        super().__init__(config, spec)
        self.context = self.pair
        self.backbone = target_of(self.backbone)

    def build_predictor(self) -> SignalPredictor:
        return SignalPredictor(self.pair.tokens, self.pair.ecg.encoder.width, self.config.model)

    def build_masks(self) -> SpanMasks:
        return SpanMasks(self.pair.tokens, self.seconds, self.config.model.mask_ratio)

    def aligned_windows(self, batch: Batch, generator: Generator) -> tuple[Tensor, Tensor]:
        # As recorded in evaluation, or a prediction could be matched to its target by the shift that they share.
        return self.windows(batch, generator, aligned=True) if self.training else (batch.x, torch.ones(len(batch), 1))

    @torch.no_grad()
    def targets(self, windows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The ECG's and the PPG's layer-normalised latents [B, T, D], and the backbone's features [B, F]."""
        features, tokens = shared(self.backbone, windows)
        ecg, ppg = (functional.layer_norm(half.float(), half.shape[-1:]) for half in tokens.chunk(2, -1))
        return ecg, ppg, features

    def draw_masks(self, masks: SpanMasks, windows: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        # In evaluation a batch shares one mask, or a prediction could be matched to its target by position alone.
        visible, hidden = masks.draw(len(windows) if self.training else 1, generator)
        return upload(visible, windows.device).expand(len(windows), -1), upload(hidden, windows.device).expand(
            len(windows), -1
        )

    def after_step(self, step: int, total_steps: int) -> float:
        momentum = ema_momentum(self.config.model, step, total_steps)
        follow(self.pair, self.context, momentum)
        return momentum


def fill_in(
    context: Embedder, predictor: SignalPredictor, signal: Tensor, latents: Tensor, mask: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """From what is visible of a signal [B, 1, L], predict its hidden `latents`. Prediction and target: [B, M, D]."""

    def predict(rows: Tensor, visible: Tensor, hidden: Tensor) -> Tensor:
        return predictor(context.encoder(context.normalise(rows), visible), visible, hidden)

    return shared(predict, signal, *mask), take(latents, mask[1])
