"""The classifiers of the supervised workloads."""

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
from jepaflow.models.objectives.classifier import Classifier
from jepaflow.models.objectives.registry import drawing_weights
from jepaflow.tasks.experiments.algoperf.facade import set_dropout

KEY = "workload.network"
CONTRACT = "build_network(shape, classes) must return a torch module that maps [B, *shape] to logits [B, classes]."
# Settings that change no image by themselves.
NOT_AUGMENTATIONS = {"count", "aspect", "stretch", "echo"}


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
