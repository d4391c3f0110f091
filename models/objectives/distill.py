"""A JEPA with a frozen target: from a view, a small encoder predicts a teacher's embedding of the clean image."""

import numpy as np
from torch import Generator, Tensor, nn
from torch.nn import functional

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.models.augmentations import image_views
from jepaflow.models.batch import Batch
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.registry import build_encoder
from jepaflow.models.frozen.model import FrozenModel
from jepaflow.models.frozen.store import frozen_description, frozen_weights
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective, Outcome
from jepaflow.models.objectives.lejepa import build_projector
from jepaflow.models.objectives.registry import build_objective
from jepaflow.models.statistics.distributed import shared
from jepaflow.models.upload import upload


class Teacher(FrozenModel):
    """Images as the teacher's own spec prepares them → its embeddings."""

    def __init__(self, digest: str) -> None:
        description = frozen_description(digest)
        assert description.spec
        super().__init__(digest, description.spec, description.features)

    def load(self) -> Embedder:
        objective = build_objective(self.description.config, self.spec)
        objective.load_state_dict(frozen_weights(self.digest))
        return objective.embedder()

    def run(self, network: nn.Module, x: Tensor) -> Tensor:
        return network(x)[0]

    def cache(self, batch: Batch) -> None:
        self.of_samples(batch.ids.tolist(), "clean", lambda places: batch.x[places])

    def targets(self, batch: Batch) -> Tensor:
        """For a batch that was prepared for the student. A run caches its samples first, at the teacher's own size;
        any others, as when a stored student is evaluated, are resized."""
        ids = batch.ids.tolist()
        view = "resized" + str(list(batch.x.shape[1:])) if self.uncached(ids, "clean") else "clean"
        return upload(self.of_samples(ids, view, lambda places: self._resized(batch.x[places])), batch.x.device)

    def _resized(self, x: Tensor) -> Tensor:
        if x.shape[1] != (channels := len(self.spec.channels)):
            x = x.mean(1, keepdim=True).expand(-1, channels, -1, -1)
        return functional.interpolate(x, self.spec.size, mode="bilinear", antialias=True)


class Distill(Objective):
    def __init__(self, config: Config, spec: InputSpec) -> None:
        super().__init__()
        self.config = config
        self.backbone = Embedder(spec, Student(config, spec), "mean")

    @property
    def teacher(self) -> Teacher:
        """It is no part of the student, which loads and serves without it."""
        if not self.config.model.frozen:
            raise InputError(
                "model.objective: distill needs a teacher. Set model.teacher, such as models:/NAME@champion."
            )
        return Teacher(self.config.model.frozen)

    def forward(self, batch: Batch, generator: Generator) -> Outcome:
        one = self.config.views.model_copy(update={"count": 1})
        prediction = shared(lambda rows: self.backbone(rows)[0], image_views(batch.x, one, generator)[0]).float()
        target = functional.normalize(self.teacher.targets(batch))
        distance = 1 - functional.cosine_similarity(prediction, target).mean()
        scale = target.shape[1] ** 0.5  # to the unit variance that the gate and screening expect of targets
        return Outcome(
            distance, {"distance": distance}, scale * prediction[:, None], scale * target[:, None], prediction
        )

    def uncached_passes(self, ids: np.ndarray) -> int:
        return self.teacher.uncached(ids.tolist(), "clean")

    def views(self, batch: Batch, generator: Generator) -> Tensor:
        return image_views(batch.x, self.config.views, generator)

    def embedders(self) -> dict[str, Embedder]:
        return {"image": self.backbone}


class Student(Encoder):
    """Any encoder and its predictor. The prediction is the embedding: it has the teacher's geometry, which is what a
    head on few labels needs."""

    tokens = 1

    def __init__(self, config: Config, spec: InputSpec) -> None:
        super().__init__()
        self.encoder, self.width = build_encoder(config.model, spec), config.model.projector[1]
        self._flatten = config.model.pooling == "flatten"
        features = self.encoder.width * (self.encoder.tokens if self._flatten else 1)
        self.predictor = build_projector(features, config.model)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.encoder(x)
        return functional.normalize(self.predictor(tokens.flatten(1) if self._flatten else tokens.mean(1)))[:, None]
