"""An objective's parameters, as a submission sees them."""

from typing import Self

from torch import Generator, nn
from torch.nn.modules.batchnorm import _BatchNorm

from jepaflow.models.batch import Batch
from jepaflow.models.encoders.vit import Block
from jepaflow.models.objectives.base import Objective, Outcome
from jepaflow.tasks.experiments.algoperf.spec import ParameterType

# Each is a layer's weight's type, and its bias's.
LAYERS = {
    (_BatchNorm,): (ParameterType.BATCH_NORM_SCALE, ParameterType.BATCH_NORM_BIAS),
    (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm): (ParameterType.LAYER_NORM_SCALE, ParameterType.LAYER_NORM_BIAS),
    (nn.Conv1d, nn.Conv2d, nn.Conv3d): (ParameterType.CONV_WEIGHT, ParameterType.BIAS),
    (nn.Embedding,): (ParameterType.EMBEDDING, ParameterType.BIAS),
    (nn.MultiheadAttention,): (ParameterType.ATTENTION_QKV, ParameterType.ATTENTION_BIAS),
    (nn.Module,): (ParameterType.WEIGHT, ParameterType.BIAS),
}


class Trainable(nn.Module):
    """The objective without its EMA targets, which a submission that moves every parameter would spoil."""

    objective: Objective

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        vars(self)["objective"] = objective  # set like this, it is no child
        self._parameters, self._buffers = objective._parameters, objective._buffers
        for name, child in objective.named_children():
            if name not in objective.ema_modules:
                self.add_module(name, child)

    def train(self, mode: bool = True) -> Self:
        self.training = self.objective.train(mode).training
        return self

    def forward(self, batch: Batch, generator: Generator) -> Outcome:
        return self.objective(batch, generator)


def parameter_types(model: nn.Module) -> dict[str, ParameterType]:
    """By the layer that holds each parameter."""
    attention: dict[nn.Module, ParameterType] = {}
    for layer in model.modules():
        if isinstance(layer, Block):
            attention |= {layer.qkv: ParameterType.ATTENTION_QKV, layer.out: ParameterType.ATTENTION_OUT}
        elif isinstance(layer, nn.MultiheadAttention):
            attention[layer.out_proj] = ParameterType.ATTENTION_OUT

    def type_of(name: str) -> ParameterType:
        path, _, own = name.rpartition(".")
        layer = model.get_submodule(path)
        if layer in attention:
            return ParameterType.ATTENTION_BIAS if "bias" in own else attention[layer]
        return next(types for kinds, types in LAYERS.items() if isinstance(layer, kinds))["bias" in own]

    return {name: type_of(name) for name, _ in model.named_parameters()}
