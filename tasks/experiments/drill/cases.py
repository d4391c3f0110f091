"""The drill's runs and their results, and the models that they train: each takes about a second of one core."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from jepaflow.configs.loading import load_config
from jepaflow.configs.model import ModelConfig
from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.convnet import map_to_tokens, norm_2d
from jepaflow.models.encoders.mlp import Mlp
from jepaflow.models.encoders.registry import build_encoder
from jepaflow.models.encoders.resnet import Residual
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective
from jepaflow.models.objectives.classifier import Classifier
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.faults.finding import Finding, alarms

ROUND_STEPS = 20
SGD_LR = 0.05
_SHARED: dict[str, Any] = {
    "data.image_size": 16,
    "federation.sites": 1,
    "views.rotate": 20,
    "train": {"optimizer": "adamw", "lr": 4e-3, "momentum": None, "weight_decay": 0.05, "batch_size": 32},
    "train.precision": "float32",
}
WORKLOADS: dict[str, dict[str, Any]] = {
    "mlp": {"model.width": 64, "model.depth": 2, "train.steps": 400, "train.clip": None, "train.lr": 3e-3},
    "cnn": {"model.width": 32, "model.depth": 3, "train.steps": 300, "train.clip": None, "train.lr": 3e-3},
    "resnet": {"model.width": 16, "train.steps": 300, "train.clip": None, "train.lr": 3e-3},
    "lejepa": {"model.width": 32, "model.depth": 3, "model.projector": [64, 16], "model.sigreg_directions": 32}
    | {"train.steps": 200},
    "ijepa": {"model.objective": "ijepa", "model.encoder": "vit", "model.pooling": "mean", "model.heads": 2}
    | {"model.width": 32, "model.depth": 1, "model.pred_width": 16, "model.pred_depth": 1, "model.target_blocks": 2}
    | {"model.ema": [0.99, 1.0], "train.steps": 200},
}
CLASSIFIERS = ("mlp", "cnn", "resnet")
HEALTHY = "healthy"
# What healthy runs do that looks like a fault, with the config for each.
# An EMA target that follows closely can make I-JEPA's loss rise late in a run.
DISTRACTIONS = {
    "none": {},
    "gradient_spike": {},
    "small_first_layer": {},
    "frozen_layer": {},
    "accumulation": {},
    "ends_at_zero": {"train.final_lr_ratio": 0.0},
    "rising_loss": {"model.ema": [0.98, 1.0]},
}


class Case(Value):
    """`settings` are dotted config keys. `flaw` is a fault of the network or the split that no config key makes."""

    workload: str
    source: str
    seed: int
    sgd: bool = False
    distraction: str = "none"
    truth: str = HEALTHY
    settings: dict[str, Any] = {}
    flaw: str | None = None
    strength: float | None = None
    onset: int = 0


class CaseResult(Value):
    """`noticed` is the steps taken when the true cause first led the findings; `accuracy` is on held-out samples."""

    case: Case
    findings: tuple[Finding, ...]
    noticed: int | None
    accuracy: float

    @property
    def verdict(self) -> str:
        return verdict(self.findings)

    @property
    def delay(self) -> int | None:
        return None if self.noticed is None else self.noticed - self.case.onset


class Pair(Value):
    """A faulty run and its healthy control. `mended` is the faulty run with the suggested fix, if there was one."""

    healthy: CaseResult
    faulty: CaseResult
    mended: CaseResult | None


class SmallResNet(Encoder):
    def __init__(self, config: ModelConfig, spec: InputSpec) -> None:
        super().__init__()
        self.width, half = config.width, config.width // 2
        self.tokens = math.prod(math.ceil(side / 4) for side in spec.size)
        stem = nn.Conv2d(len(spec.channels), half, 3, 2, 1, bias=False), norm_2d(config.norm, half), nn.ReLU()
        self.layers = nn.Sequential(
            *stem, Residual(half, self.width, config.norm), Residual(self.width, self.width, config.norm)
        )

    def forward(self, x: Tensor) -> Tensor:
        return map_to_tokens(self.layers(x))


def config_of(case: Case) -> Config:
    settings: dict[str, Any] = {**_SHARED, "data.source": case.source, "seed": case.seed, **WORKLOADS[case.workload]}
    settings |= {"train.lr": SGD_LR} if case.sgd else {}
    settings |= case.settings
    return load_config("digits", settings | {"federation.rounds": max(1, settings["train.steps"] // ROUND_STEPS)})


def objective_of(case: Case, config: Config, spec: InputSpec, classes: int) -> Objective:
    if case.workload not in CLASSIFIERS:
        return build_objective(config, spec)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(case.seed)
        encoder: Encoder
        if case.workload == "mlp":
            encoder = Mlp(config.model, spec, nn.Sigmoid if case.flaw == "sigmoids" else nn.ReLU)
        else:
            encoder = (SmallResNet if case.workload == "resnet" else build_encoder)(config.model, spec)
        backbone = Embedder(spec, encoder, "flatten")
        return Classifier(backbone, nn.Linear(backbone.features, classes))


def verdict(findings: tuple[Finding, ...] | list[Finding]) -> str:
    """The first cause, and for a code bug its kind."""
    first = next(iter(alarms(findings)), None)
    return HEALTHY if first is None else (first.cause == "code_bug" and first.kind) or first.cause
