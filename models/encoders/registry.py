"""Encoders by name."""

from jepaflow.configs.model import ModelConfig
from jepaflow.configs.names import resolve
from jepaflow.configs.own_code import is_own
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.own import OwnEncoder
from jepaflow.models.inputs import InputSpec

ENCODERS = {
    "convnet": "jepaflow.models.encoders.convnet:ConvNet",
    "hf": "jepaflow.models.encoders.hugging_face:HuggingFace",
    "resnet18": "jepaflow.models.encoders.resnet:ResNet18",
    "vit": "jepaflow.models.encoders.vit:VisionTransformer",
}
SIGNAL_ENCODERS = {"convnet": "jepaflow.models.encoders.convnet1d:ConvNet1d", "vit": ENCODERS["vit"]}


def build_encoder(config: ModelConfig, spec: InputSpec) -> Encoder:
    if is_own(config.encoder):
        return OwnEncoder(config, spec)
    if spec.kind == "signal":
        return resolve(config.encoder, SIGNAL_ENCODERS, "model.encoder (for signals)")(config, spec)
    return resolve(config.encoder, ENCODERS, "model.encoder")(config, spec)
