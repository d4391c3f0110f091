"""Supervised classification, for the workloads and the drill."""

from dataclasses import dataclass

from torch import Generator, Tensor, nn
from torch.nn import functional

from jepaflow.configs.model import ViewsConfig
from jepaflow.models.augmentations import image_views
from jepaflow.models.batch import Batch
from jepaflow.models.embedder import Embedder
from jepaflow.models.objectives.base import Objective, Outcome
from jepaflow.models.statistics.distributed import shared


@dataclass(frozen=True)
class Classified(Outcome):
    logits: Tensor


class Classifier(Objective):
    """Cross-entropy against the batch's `y`: classes [B], or their probabilities [B, K]."""

    def __init__(
        self, backbone: Embedder, head: nn.Module, augment: ViewsConfig | None = None, label_smoothing: float = 0.0
    ) -> None:
        super().__init__()
        self.backbone, self.head, self.label_smoothing = backbone, head, label_smoothing
        self.augment = augment and augment.model_copy(update={"count": 1})

    def forward(self, batch: Batch, generator: Generator) -> Classified:
        x = image_views(batch.x, self.augment, generator)[0] if self.augment and self.training else batch.x
        features = shared(lambda rows: self.backbone(rows)[0], x)
        logits, labels = self.head(features).float(), batch.tensors["y"]
        truth = labels if labels.ndim == 2 else functional.one_hot(labels, logits.shape[1]).float()
        loss = functional.cross_entropy(logits, labels, label_smoothing=self.label_smoothing * self.training)
        return Classified(loss, {}, logits.softmax(1)[:, None], truth[:, None], features, logits)

    def embedders(self) -> dict[str, Embedder]:
        return {"image": self.backbone}
