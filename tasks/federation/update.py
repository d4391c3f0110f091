"""An update: deltas of the weights (compressed, if so configured) and values of the buffers."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from jepaflow.configs.federation import FederationConfig
from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.sharding import ShardingConfig
from jepaflow.models.objectives.base import Role, names_with_role
from jepaflow.tasks.federation.compression import compress, decompress
from jepaflow.tasks.sharding.tensors import add_prefixes, strip_prefix

Tensors = dict[str, Tensor]


class Claim(Value):
    """What a site says of its update, in the manifest, where the update's hash covers it."""

    run: str
    site: int
    round: int
    attempt: int
    base: str
    samples: int

    def metadata(self) -> dict[str, str]:
        return {key: str(value) for key, value in self}


@dataclass(frozen=True)
class Update:
    deltas: Tensors
    buffers: Tensors

    @classmethod
    def between(cls, before: Mapping[str, Tensor], after: Mapping[str, Tensor], roles: Mapping[str, Role]) -> "Update":
        return cls(
            {name: after[name] - before[name] for name in names_with_role(roles, Role.TRAINABLE, Role.EMA)},
            {name: after[name] for name in names_with_role(roles, Role.BUFFER)},
        )

    def applied_to(self, weights: Mapping[str, Tensor]) -> Tensors:
        return {**weights, **{name: weights[name] + delta for name, delta in self.deltas.items()}, **self.buffers}


def pack(update: Update, residual: Mapping[str, Tensor], config: FederationConfig) -> tuple[Tensors, Tensors]:
    """The tensors to send, and what compression left out, for the site to add next time."""
    payload, residual = compress(update.deltas, residual, config)
    return add_prefixes(delta=payload, buffer=update.buffers), dict(residual)


def sent_layout(config: Config) -> ShardingConfig:
    """A compressed update is a few large tensors; cut into equal shards, its parity is no larger than one of them."""
    compressed = config.federation.compression != "none"
    return config.sharding.model_copy(update={"strategy": "tensor_parallel"}) if compressed else config.sharding


def unpack(
    sent: Mapping[str, Tensor], weights: Mapping[str, Tensor], roles: Mapping[str, Role], config: FederationConfig
) -> Update:
    """Raises ValueError unless what was sent has exactly the model's names, shapes and dtypes."""
    payload, buffers = strip_prefix(sent, "delta"), strip_prefix(sent, "buffer")
    if len(payload) + len(buffers) != len(sent):
        raise ValueError("it holds tensors that are neither deltas nor buffers")
    moving = names_with_role(roles, Role.TRAINABLE, Role.EMA)
    deltas = decompress(payload, {name: torch.Size(weights[name].shape) for name in moving}, config)
    for found, expected in ((deltas, moving), (buffers, names_with_role(roles, Role.BUFFER))):
        if odd := sorted(set(found) ^ set(expected)):
            raise ValueError(f"{odd[0]} is {'not in the model' if odd[0] in found else 'missing'}")
        for name in expected:
            sent_form, model_form = ((tensor.dtype, tuple(tensor.shape)) for tensor in (found[name], weights[name]))
            if sent_form != model_form:
                raise ValueError(f"{name} is {sent_form}, where the model's is {model_form}")
    return Update({name: deltas[name] for name in moving}, buffers)
