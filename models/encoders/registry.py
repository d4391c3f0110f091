"""Encoders by name."""

from jepaflow.configs.model import ModelConfig
from jepaflow.configs.names import resolve
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.inputs import InputSpec

ENCODERS = {
    "convnet": "jepaflow.models.encoders.convnet:ConvNet",
    "resnet18": "jepaflow.models.encoders.resnet:ResNet18",
    "vit": "jepaflow.models.encoders.vit:VisionTransformer",
}


def build_encoder(config: ModelConfig, spec: InputSpec) -> Encoder:
    return resolve(config.encoder, ENCODERS, "model.encoder")(config, spec)
