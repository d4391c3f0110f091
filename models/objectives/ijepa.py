"""I-JEPA (Assran et al., 2023): from a context block, predict an EMA encoder's latents of other blocks."""

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from jepaflow.configs.model import ModelConfig
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.models.augmentations import image_views
from jepaflow.models.batch import Batch
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.registry import build_encoder
from jepaflow.models.encoders.vit import VisionTransformer, grid_positions, take, transformer
from jepaflow.models.inputs import InputSpec
from jepaflow.models.masks import BlockMasks
from jepaflow.models.objectives.base import Objective, Outcome
from jepaflow.models.objectives.ema import ema_momentum, follow, target_of
from jepaflow.models.statistics.distributed import shared
from jepaflow.models.upload import upload


class Predictor(nn.Module):
    """A narrow transformer over the context's tokens and one query for each patch of a target block."""

    positions: Tensor

    def __init__(self, grid: tuple[int, ...], config: ModelConfig) -> None:
        super().__init__()
        self.narrow = nn.Linear(config.width, config.pred_width)
        self.query = nn.Parameter(torch.randn(config.pred_width) * 0.02)
        self.register_buffer("positions", grid_positions(grid, config.pred_width), persistent=False)
        self.blocks = transformer(config.pred_width, config.pred_depth, config.heads)
        self.widen = nn.Linear(config.pred_width, config.width)

    def forward(self, tokens: Tensor, context: Tensor, targets: Tensor) -> Tensor:
        """Tokens [B, K, D] at patches `context` → latents [B, blocks·M, D] at patches `targets` [B, blocks, M]."""
        count, blocks, size = targets.shape
        known = (self.narrow(tokens) + self.positions[context]).repeat_interleave(blocks, 0)
        queries = self.query + self.positions[targets.flatten(0, 1)]
        answers = self.blocks(torch.cat([known, queries], 1))[:, -size:]
        return self.widen(answers).view(count, blocks * size, -1)


class IJepa(Objective):
    ema_modules = ("target",)

    def __init__(self, config: Config, spec: InputSpec) -> None:
        super().__init__()
        self.config = config
        encoder = build_encoder(config.model, spec)
        if not isinstance(encoder, VisionTransformer):
            raise InputError(f"model.encoder: ijepa hides patches, which {config.model.encoder} cannot. Set it to vit.")
        self.masks = BlockMasks(encoder.grid, config.model)
        self.context = encoder
        self.target = Embedder(spec, target_of(encoder), config.model.pooling)
        self.predictor = Predictor(encoder.grid, config.model)

    def forward(self, batch: Batch, generator: Generator) -> Outcome:
        images = image_views(batch.x, self.config.views.model_copy(update={"count": 1}), generator)[0]
        # In evaluation a batch shares one mask, or a prediction could be matched to its target by position alone.
        masks = self.masks.draw(len(batch) if self.training else 1, generator)
        context = upload(masks.context, images.device).expand(len(batch), -1)
        targets = upload(masks.targets, images.device).expand(len(batch), -1, -1)
        prediction, target, features = shared(self._latents, images, context, targets)
        loss = functional.smooth_l1_loss(prediction, target)
        return Outcome(loss, {"prediction": loss}, prediction, target, features)

    def _latents(self, images: Tensor, context: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.no_grad():
            features, latents = self.target(images)
            target = take(functional.layer_norm(latents.float(), latents.shape[-1:]), targets.flatten(1))
        prediction = self.predictor(self.context(self.target.normalise(images), context), context, targets).float()
        return prediction, target, features

    def after_step(self, step: int, total_steps: int) -> float:
        momentum = ema_momentum(self.config.model, step, total_steps)
        follow(self.target.encoder, self.context, momentum)
        return momentum

    def views(self, batch: Batch, generator: Generator) -> Tensor:
        return image_views(batch.x, self.config.views, generator)

    def embedders(self) -> dict[str, Embedder]:
        return {"image": self.target}
