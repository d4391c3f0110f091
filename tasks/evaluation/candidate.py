"""A model to be measured, as a reference that any process can load."""

import numpy as np
import torch
from torch import nn

from jepaflow.configs.adapt import CHOICES
from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.support.own_code import short_name
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.journal import RoundRecord
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.training.device import device_here

CALIBRATION_SAMPLES = 512
# In a run's scratch: its fine-tuned model, if that was kept.
FINETUNED = "finetuned.json"


class Candidate(Value):
    """Without `weights`, this is the untrained baseline: the same encoder as its seed initialises it.

    For an adapted model, that baseline is the frozen model as published.
    """

    config: Config
    spec: InputSpec
    device: str
    store: str
    weights: str | None

    def untrained(self) -> "Candidate":
        return self.model_copy(update={"weights": None})

    def has_objective_of(self, other: "Candidate") -> bool:
        return short_name(self.config.model.objective) == short_name(other.config.model.objective)

    @property
    def is_adapted(self) -> bool:
        return self.config.model.objective == "adapt"

    @property
    def needs_standardising(self) -> bool:
        """Not an adapted embedding, nor a student's copy: it gives the features that matter more variance."""
        return not (self.is_adapted or (self.config.model.objective == "distill" and self.weights))

    def with_embedding(self, name: str) -> "Candidate":
        adapt = self.config.adapt.model_copy(update={"embedding": name})
        return self.model_copy(update={"config": self.config.model_copy(update={"adapt": adapt})})

    def as_finetuned(self) -> "Candidate":
        verification = self.config.verification.model_copy(update={"finetuned": True})
        return self.model_copy(update={"config": self.config.model_copy(update={"verification": verification})})

    def embedding_choices(self) -> dict[str, "Candidate"]:
        """Empty unless the labels are to choose among an adapted model's embeddings."""
        choosing = self.is_adapted and self.weights and self.config.adapt.embedding == "auto"
        return {name: self.with_embedding(name) for name in CHOICES} if choosing else {}

    def load(self) -> Objective:
        model = self.with_embedding("published") if self.is_adapted and self.weights is None else self
        objective = build_objective(model.config, self.spec).to(device_here(self.device))
        if self.weights is not None:
            objective.load_state_dict(Store(self.store).get(self.weights).tensors)
        return objective.eval()

    @torch.no_grad()
    def calibrated_untrained(self, training_samples: list[Samples]) -> Objective | None:
        """The baseline with the data's BatchNorm statistics, if it has such layers. That may help it or hurt it, and
        a model must beat the better of the two: neither form has learned anything."""
        objective = self.untrained().load()
        norms = [module for module in objective.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
        pool = Pool.of(training_samples, CALIBRATION_SAMPLES)
        if not norms or len(pool) < 2:
            return None
        for norm in norms:
            norm.momentum = None  # a plain average over the batches
        generator = torch.Generator().manual_seed(0)
        for places in np.array_split(np.arange(len(pool)), max(1, len(pool) // 64)):
            objective.train()(pool.batch(places).to(device_here(self.device)), generator)
        return objective.eval()


def candidate_of(folder: RunFolder, run: Run, record: RoundRecord) -> Candidate:
    return Candidate(
        config=run.config,
        spec=run.data.spec,
        device=run.environment.device,
        store=str(folder.store),
        weights=record.result if record.round or run.is_fit else None,
    )


def final_candidate(folder: RunFolder, run: Run, last: RoundRecord) -> Candidate:
    """What the run would serve."""
    tuned = folder.scratch / FINETUNED
    return Candidate.model_validate_json(tuned.read_bytes()) if tuned.exists() else candidate_of(folder, run, last)
