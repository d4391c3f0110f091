"""A config with its samples: what to train, and how to score it."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from jepaflow.configs.schema import Config
from jepaflow.models.objectives.base import Objective
from jepaflow.models.objectives.registry import build_objective
from jepaflow.models.seeding import seed_for
from jepaflow.tasks.data.prepared import PreparedData, Target
from jepaflow.tasks.evaluation.pool import BATCH_SIZE
from jepaflow.tasks.evaluation.probes import one_blas_thread
from jepaflow.tasks.evaluation.protocol import Protocol
from jepaflow.tasks.experiments.workloads.networks import build_classifier
from jepaflow.tasks.experiments.workloads.splits import Split, Splits, real_splits
from jepaflow.tasks.training.assembly import Seeds, assemble
from jepaflow.tasks.training.device import choose_device, choose_precision
from jepaflow.tasks.training.held_out import in_eval_mode
from jepaflow.tasks.training.loop import Training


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
        objective, precision = self.untrained(config.seed).to(device), choose_precision(config.train.precision, device)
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
        for start in range(0, len(split), BATCH_SIZE):
            batch = split.batch(places[start : start + BATCH_SIZE]).to(device)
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


def reaches(score: float, target: float | None, higher_is_better: bool) -> bool:
    return target is not None and (score >= target if higher_is_better else score <= target)
