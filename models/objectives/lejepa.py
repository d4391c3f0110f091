"""LeJEPA (Balestriero and LeCun, 2025): views agree, and SIGReg keeps them from agreeing on a constant."""

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from jepaflow.configs.model import ModelConfig
from jepaflow.configs.schema import Config
from jepaflow.models.augmentations import image_views
from jepaflow.models.batch import Batch
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.registry import build_encoder
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective, Outcome
from jepaflow.models.statistics.distributed import shared
from jepaflow.models.upload import upload


def build_projector(features: int, config: ModelConfig) -> nn.Sequential:
    hidden, last = config.projector
    norm = nn.BatchNorm1d(hidden) if config.norm == "batch" else nn.LayerNorm(hidden)
    return nn.Sequential(nn.Linear(features, hidden, bias=False), norm, nn.ReLU(True), nn.Linear(hidden, last))


def lejepa_outcome(projections: Tensor, features: Tensor, config: ModelConfig, generator: Generator) -> Outcome:
    """(1 − λ) · mean‖z − z̄‖²/D + λ · SIGReg(z) for projections z of [views, B, D], z̄ being the views' mean."""
    projections = projections.float()
    invariance = (projections - projections.mean(0)).square().mean()
    gaussianity = sigreg(projections, config.sigreg_directions, generator)
    return Outcome(
        loss=torch.lerp(invariance, gaussianity, config.sigreg_weight),
        terms={"invariance": invariance, "sigreg": gaussianity},
        prediction=projections[0, :, None],
        target=projections[1, :, None],
        features=features,
    )


class LeJepa(Objective):
    def __init__(self, config: Config, spec: InputSpec) -> None:
        super().__init__()
        self.config = config
        self.backbone = Embedder(spec, build_encoder(config.model, spec), config.model.pooling)
        self.projector = build_projector(self.backbone.features, config.model)
        any_size = self.backbone.encoder.takes_any_size and config.model.pooling == "mean"
        self.window = config.views.window if any_size else None

    def forward(self, batch: Batch, generator: Generator) -> Outcome:
        views = self.views(batch, generator)
        features = shared(lambda rows: self.backbone(rows)[0], views.flatten(0, 1))
        projections = self.projector(features).unflatten(0, views.shape[:2])
        return lejepa_outcome(projections, features[: len(batch)], self.config.model, generator)

    def views(self, batch: Batch, generator: Generator) -> Tensor:
        return image_views(batch.x, self.config.views, generator, self.window)

    def embedders(self) -> dict[str, Embedder]:
        return {"image": self.backbone}


KNOTS = 17
LAST_KNOT = 3.0


def sigreg(projections: Tensor, directions: int, generator: Generator) -> Tensor:
    """The Epps–Pulley statistic of [..., B, D] along fresh random unit directions, averaged.

    B · 2∫₀³ |φ̂(t) − exp(−t²/2)|² · exp(−t²/2) dt by the trapezoid rule, φ̂ being the empirical characteristic function.
    """
    device = projections.device
    unit = functional.normalize(torch.randn(projections.shape[-1], directions, generator=generator), dim=0)
    knots = torch.linspace(0, LAST_KNOT, KNOTS, device=device)
    gaussian = torch.exp(-knots.square() / 2)
    with torch.autocast(device.type, enabled=False):
        angles = (projections.float() @ upload(unit, device))[..., None] * knots
        gap = (angles.cos().mean(-3) - gaussian).square() + angles.sin().mean(-3).square()
        return 2 * projections.shape[-2] * torch.trapezoid(gap * gaussian, knots).mean()
