"""The supervised workloads that the drill trains beside the JEPAs."""

import math

from torch import Generator, Tensor, nn
from torch.nn import functional

from jepaflow.configs.model import ModelConfig
from jepaflow.models.batch import Batch
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.convnet import map_to_tokens, norm_2d
from jepaflow.models.encoders.resnet import Residual
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective, Outcome


class Mlp(Encoder):
    tokens = 1

    def __init__(self, config: ModelConfig, spec: InputSpec, activation: type[nn.Module]) -> None:
        super().__init__()
        self.width = config.width
        inputs = [math.prod(spec.shape)] + [config.width] * (config.depth - 1)
        self.layers = nn.Sequential(*(part for size in inputs for part in (nn.Linear(size, self.width), activation())))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x.flatten(1))[:, None]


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


class Classifier(Objective):
    """Cross-entropy against the batch's `y`."""

    def __init__(self, encoder: Encoder, spec: InputSpec, classes: int) -> None:
        super().__init__()
        self.backbone = Embedder(spec, encoder, "flatten")
        self.head = nn.Linear(self.backbone.features, classes)

    def forward(self, batch: Batch, generator: Generator) -> Outcome:
        features, _ = self.backbone(batch.x)
        logits, labels = self.head(features), batch.tensors["y"]
        truth = functional.one_hot(labels, logits.shape[1]).float()
        return Outcome(
            functional.cross_entropy(logits, labels), {}, logits.softmax(1)[:, None], truth[:, None], features
        )

    def embedders(self) -> dict[str, Embedder]:
        return {"image": self.backbone}
