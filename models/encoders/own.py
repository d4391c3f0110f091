"""A user's encoder: any module that maps a batch to vectors, tokens or a feature map."""

import torch
from torch import Tensor, nn

from jepaflow.configs.errors import InputError
from jepaflow.configs.model import ModelConfig
from jepaflow.configs.own_code import blamed, import_own, short_name
from jepaflow.models.encoders.base import Encoder
from jepaflow.models.encoders.convnet import map_to_tokens
from jepaflow.models.inputs import InputSpec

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
