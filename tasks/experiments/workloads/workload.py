"""A config with its samples: the JEPA or classifier to train, and how to score it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from jepaflow.configs.model import ViewsConfig
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.own_code import blamed, import_own, short_name
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.mlp import Mlp
from jepaflow.models.encoders.registry import build_encoder
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective
from jepaflow.models.objectives.classifier import Classifier
from jepaflow.models.objectives.registry import build_objective, drawing_weights
from jepaflow.models.seeding import seed_for
from jepaflow.tasks.data.prepared import PreparedData, Target
from jepaflow.tasks.evaluation.head_validation import one_blas_thread
from jepaflow.tasks.evaluation.pool import MAX_BATCH_SIZE
from jepaflow.tasks.evaluation.protocol import Protocol
from jepaflow.tasks.experiments.algoperf.facade import set_dropout
from jepaflow.tasks.experiments.workloads.splits import Split, Splits, real_splits
from jepaflow.tasks.training.assembly import Seeds, assemble
from jepaflow.tasks.training.device import choose_device
from jepaflow.tasks.training.loop import Training
from jepaflow.tasks.training.recorded import in_eval_mode

KEY = "workload.network"
CONTRACT = "build_network(shape, classes) must return a torch module that maps [B, *shape] to logits [B, classes]."
# Settings that change no image by themselves.
NOT_AUGMENTATIONS = {"count", "aspect", "stretch", "echo"}


@dataclass(frozen=True)
class Workload:
    config: Config
    splits: Splits

    @classmethod
    def of(cls, config: Config, data: PreparedData) -> "Workload":
        return cls(config, real_splits(config, data))

    @property
    def supervised(self) -> bool:
        return self.config.workload.network is not None

    @property
    def score(self) -> str:
        """The metric that the target is for. Only a check takes data without labels, where a loss stands in."""
        target = self.splits.target
        if target is None:
            return "validation/loss"
        return f"validation/{'accuracy' if self.supervised else 'probe_accuracy' if target.classes else 'probe_mae'}"

    @property
    def higher_is_better(self) -> bool:
        return self.score.endswith("accuracy")

    @property
    def metrics(self) -> set[str]:
        """What `evaluate` gives."""
        scored = ("train", "validation", "test")[not self.supervised :]
        return {f"{split}/{name}" for split in scored for name in ("loss", self.score.partition("/")[2])} | {
            "train/loss"
        }

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(split) for name, split in self._scored.items()}

    @property
    def total_steps(self) -> int:
        train = self.config.train
        return math.ceil(train.epochs * len(self.splits.train) / train.batch_size) if train.epochs else train.steps

    def reaches_target(self, score: float) -> bool:
        return reaches(score, self.config.workload.target, self.higher_is_better)

    def untrained(self, seed: int) -> Objective:
        config, target = self.config.model_copy(update={"seed": seed}), self.splits.target
        if self.supervised and target:
            return build_classifier(config, self.splits.spec, len(target.classes))
        return build_objective(config, self.splits.spec)

    def training(self) -> Training:
        """From the start. It seeds torch's own generator, which dropout draws from."""
        config, splits, device = self.config, self.splits, choose_device(self.config.train.device)
        objective, precision = self.untrained(config.seed).to(device), config.train.precision
        seeds = Seeds(seed_for(config.seed, "order"), seed_for(config.seed, "views"), config.seed)
        torch.manual_seed(seed_for(config.seed, "dropout"))
        return assemble(
            config, objective, splits.spec, splits.train, self.total_steps, seeds, precision=precision, scoring=self
        )

    @torch.no_grad()
    def evaluate(self, objective: Objective) -> dict[str, float]:
        """In float32 and eval mode, on the same samples and views each time. Training goes on as if it had not run."""
        with in_eval_mode(objective), torch.random.fork_rng(devices=[]):
            metrics = {
                f"{name}/{metric}": value
                for name, split in self._scored.items()
                for metric, value in self._measure(objective, split).items()
            }
            target = None if self.supervised else self.splits.target
            return metrics | (self._probe(objective, target) if target else {})

    @property
    def _scored(self) -> dict[str, Split]:
        return {"train": self.splits.known, "validation": self.splits.validation, "test": self.splits.test}

    def _measure(self, objective: Objective, split: Split) -> dict[str, float]:
        """A classifier on the whole split. A JEPA on one batch, since its loss depends on the batch's size."""
        device, places = next(objective.parameters()).device, np.arange(len(split))
        if not self.supervised:
            batch = split.batch(places[: self.config.train.batch_size]).to(device)
            return {"loss": objective(batch, torch.Generator().manual_seed(0)).loss.item()}
        loss = right = 0.0
        for start in range(0, len(split), MAX_BATCH_SIZE):
            batch = split.batch(places[start : start + MAX_BATCH_SIZE]).to(device)
            outcome = objective(batch, torch.Generator())
            loss += outcome.loss.item() * len(batch)
            right += (outcome.logits.argmax(1) == batch.tensors["y"]).sum().item()
        return {"loss": loss / len(split), "accuracy": right / len(split)}

    def _probe(self, objective: Objective, target: Target) -> dict[str, float]:
        """The gate's few-label probe, fitted once and scored on both halves of the hold-out."""
        splits = list(self._scored.values())
        side = np.repeat(np.arange(len(splits)), [len(split) for split in splits])
        labels = np.concatenate([split.labels for split in splits])
        rows = ((np.flatnonzero(side == 0), np.flatnonzero(side > 0)),)
        protocol = Protocol(target, "held out", labels, side, rows, self.config.verification.labels_per_class)
        features = np.concatenate([split.pool.embed(objective.embedder()) for split in splits])
        with one_blas_thread():
            scores = protocol.scores(features, "few_label")
        means = (scores.sums / scores.counts).tolist()
        return {
            f"{name}/probe_{protocol.metric}": mean for name, mean in zip(("validation", "test"), means, strict=True)
        }


class OwnNetwork(Encoder):
    """A user's whole network. Its logits stand as its features."""

    tokens = 1

    def __init__(self, file: str, spec: InputSpec, classes: int) -> None:
        super().__init__()
        build = import_own(f"{file}:build_network", KEY)
        with blamed(KEY, file, CONTRACT), torch.no_grad():
            self.network, self.width = build(spec.shape, classes), classes
            shape = list(self.network.eval()(torch.zeros(2, *spec.shape)).shape)
        if shape != [2, classes] or not list(self.network.parameters()):
            found = "has no parameter" if shape == [2, classes] else f"gave {shape} for 2 samples of {classes} classes"
            raise InputError(f"{KEY}: {short_name(file)} {found}. {CONTRACT}")

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)[:, None]


def reaches(score: float, target: float | None, higher_is_better: bool) -> bool:
    return target is not None and (score >= target if higher_is_better else score <= target)


def build_classifier(config: Config, spec: InputSpec, classes: int) -> Classifier:
    settings = config.workload
    head: nn.Module
    with drawing_weights(config.seed):
        if settings.network in ("mlp", "cnn"):
            encoder = (Mlp if settings.network == "mlp" else build_encoder)(config.model, spec)
            backbone = Embedder(spec, encoder, config.model.pooling)
            head = nn.Sequential(nn.Dropout(0.0), nn.Linear(backbone.features, classes))
        else:
            backbone, head = Embedder(spec, OwnNetwork(str(settings.network), spec, classes), "flatten"), nn.Identity()
    augment = config.views if spec.kind == "image" and _augments(config.views) else None
    classifier = Classifier(backbone, head, augment, settings.label_smoothing).train()
    set_dropout(classifier, settings.dropout)
    return classifier


def _augments(views: ViewsConfig) -> bool:
    return any(views.model_dump(exclude=NOT_AUGMENTATIONS).values())
