"""What the drill trains: each takes about a second of one core."""

from typing import Any

import torch
from torch import nn

from jepaflow.configs.loading import load_config
from jepaflow.configs.schema import Config
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.mlp import Mlp
from jepaflow.models.encoders.registry import build_encoder
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective
from jepaflow.models.objectives.classifier import Classifier
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.experiments.drill.case import Case
from jepaflow.tasks.experiments.drill.networks import SmallResNet

ROUND_STEPS = 20
SGD_LR = 0.05
_SHARED: dict[str, Any] = {
    "data.image_size": 16,
    "federation.sites": 1,
    "train.batch_size": 32,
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
