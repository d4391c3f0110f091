"""Encoders by name, or a user's: any module that maps a batch to vectors, tokens or a feature map."""

import torch
from torch import Tensor, nn

from jepaflow.configs.model import ModelConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.names import resolve
from jepaflow.configs.support.own_code import blamed, import_own, is_own, short_name
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.convnet import map_to_tokens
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


KEY = "model.encoder"
CONTRACT = (
    "It is called with (config, spec), and must return an nn.Module that maps [B, channels, *size] "
    "to [B, width], [B, tokens, width] or [B, width, H, W]."
)
TRIAL_BATCH = 3


class OwnEncoder(Encoder):
    def __init__(self, config: ModelConfig, spec: InputSpec) -> None:
        super().__init__()
        with blamed(KEY, config.encoder, CONTRACT):
            self.network = import_own(config.encoder, KEY)(config, spec)
            output = _tried(self.network, spec) if isinstance(self.network, nn.Module) else self.network
        if not isinstance(output, Tensor) or not 2 <= output.ndim <= 4 or len(output) != TRIAL_BATCH:
            got = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise InputError(f"{KEY}: {short_name(config.encoder)} gave {got} for a batch of {TRIAL_BATCH}. {CONTRACT}")
        _, self.tokens, self.width = _as_tokens(output).shape

    def forward(self, x: Tensor) -> Tensor:
        return _as_tokens(self.network(x))


@torch.no_grad()
def _tried(network: nn.Module, spec: InputSpec) -> object:
    """In evaluation mode, so that no statistics move. This also gives lazy layers their sizes."""
    modes = {module: module.training for module in network.modules()}
    output = network.eval()(torch.zeros(TRIAL_BATCH, *spec.shape))
    for module, training in modes.items():
        module.training = training
    return output


def _as_tokens(output: Tensor) -> Tensor:
    return map_to_tokens(output) if output.ndim == 4 else output[:, None] if output.ndim == 2 else output
