"""A published vision model as a frozen feature extractor, and the trainable changes to its last blocks."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from jepaflow.configs.adapt import AdaptConfig, Feature
from jepaflow.configs.model import ModelConfig
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.models.encoders.hugging_face import HuggingFace, as_tokens
from jepaflow.models.frozen.model import RUNNING, FrozenModel
from jepaflow.models.frozen.store import (
    FrozenDescription,
    frozen_description,
    frozen_shapes,
    frozen_weights,
    store_frozen,
)
from jepaflow.models.inputs import InputSpec

# Pretrained weights bear far smaller steps than the new layers that share their learning rate.
WHOLE_SCALE, LORA_SCALE = 0.02, 0.2


class Backbone(FrozenModel):
    """Normalised images → the published embedding, and after it statistics of the patches at several depths.

    `parts` are the widths of all of these. `features` names each statistic and its block, counted from 1.
    """

    def __init__(self, digest: str, spec: InputSpec, features: tuple[Feature, ...]) -> None:
        description = frozen_description(digest)
        if not description.hidden_widths:
            raise InputError("model.init: this model gives no hidden states to adapt. Choose another model.")
        blocks = len(description.hidden_widths) - 1
        self.features = [(statistic, max(1, round(share * blocks))) for statistic, share in features]
        self.parts = [description.features, *(description.hidden_widths[block] for _, block in self.features)]
        super().__init__(digest, spec, sum(self.parts), self.features)

    def load(self) -> nn.Module:
        return _Extractor(self.description.config.model, self.spec, frozen_weights(self.digest))

    def run(self, network: nn.Module, x: Tensor) -> Tensor:
        return network(x, self.features)

    def changed(self, x: Tensor, changes: "BlockChanges") -> Tensor:
        """With gradients for `changes`, and so never cached."""
        if self.network is not None:  # merged
            return self.run(self.network, x)
        network = self.shared_network(x.device)
        with RUNNING:
            return torch.func.functional_call(network, changes.applied_to(network), (x, self.features))

    @torch.no_grad()
    def include(self, changes: "BlockChanges | None" = None) -> None:
        """Make the network a part of this module, with `changes` merged in. The cache is then left alone."""
        if self.network is None:
            self.network = self.load().eval().requires_grad_(False)
            self.network.load_state_dict(changes.applied_to(self.network) if changes else {}, strict=False)


class _Extractor(HuggingFace):
    def forward(self, x: Tensor, features: list[tuple[str, int]]) -> Tensor:  # type: ignore[override]
        output = self.run(x, hidden_states=True)
        patches = {block: self._normed_patches(output.hidden_states[block]) for _, block in dict.fromkeys(features)}
        return torch.cat([self.pooled(output), *(STATISTICS[name](patches[block]) for name, block in features)], 1)

    def _normed_patches(self, state: Tensor) -> Tensor:
        patches = as_tokens(state)[:, self.prefix_tokens :]
        if state.ndim == 3:  # a transformer's residual stream has a few huge tokens
            norm = getattr(self.network, "layernorm", None)
            fits = isinstance(norm, nn.LayerNorm) and norm.normalized_shape == patches.shape[2:]
            patches = norm(patches) if norm and fits else functional.layer_norm(patches, patches.shape[2:])
        return patches


def _spread(patches: Tensor) -> Tensor:
    return ((patches - patches.mean(1, keepdim=True)).square().mean(1) + 1e-12).sqrt()


def _centre(patches: Tensor) -> Tensor:
    """The mean of the central quarter, where the subject of a photo or a crop mostly is."""
    side = math.isqrt(patches.shape[1])
    middle = slice((side + 1) // 4, side - (side + 1) // 4)
    return patches[:, : side * side].unflatten(1, (side, side))[:, middle, middle].mean((1, 2))


# Each takes [B, patches, width] to [B, width].
STATISTICS = {"mean": lambda patches: patches.mean(1), "spread": _spread, "centre": _centre}


def store_backbone(architecture: dict[str, Any], spec: InputSpec, weights: Mapping[str, Tensor]) -> str:
    config = Config(model=ModelConfig(encoder="hf", pooling="published", architecture=architecture))
    network = HuggingFace(config.model, spec, weights)
    widths = {"features": network.features, "hidden_widths": network.hidden_widths}
    return store_frozen(FrozenDescription(config=config, **widths), weights)


class BlockChanges(nn.Module):
    """What training adds to the weights of the last blocks: a whole tensor, or with LoRA (Hu et al., 2021) B·A.

    It starts at zero. Only this is exchanged, and the frozen weights stay as they are.
    """

    def __init__(self, backbone: Backbone, config: AdaptConfig) -> None:
        super().__init__()
        shapes = frozen_shapes(backbone.digest)
        numbered = {
            name: int(found[1])
            for name in shapes
            if (found := re.search(r"\.(?:layers?|stages|blocks)\.(\d+)\.", name))
        }
        if config.blocks > (count := len(set(numbered.values()))):
            raise InputError(f"adapt.blocks: this model has {count} blocks. Set at most that many.")
        last = [name for name, block in sorted(numbered.items()) if block >= count - config.blocks]
        learned = [name for name in last if not re.search("running_|num_batches|_index$", name)]
        self.names = [name for name in learned if not config.lora_rank or len(shapes[name]) > 1]
        rank = config.lora_rank
        self.up = nn.ParameterList(
            torch.zeros((shapes[name][0], rank) if rank else shapes[name]) for name in self.names
        )
        inputs = [math.prod(shapes[name][1:]) for name in self.names] if rank else []
        self.down = nn.ParameterList(torch.randn(rank, width) / math.sqrt(width) for width in inputs)

    def applied_to(self, network: nn.Module) -> dict[str, Tensor]:
        changes = [up @ down for up, down in zip(self.up, self.down, strict=True)] if self.down else list(self.up)
        weights = map(network.get_parameter, self.names)
        return {
            name: weight + (LORA_SCALE if self.down else WHOLE_SCALE) * change.reshape(weight.shape)
            for name, weight, change in zip(self.names, weights, changes, strict=True)
        }
