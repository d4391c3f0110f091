"""timm's plain ResNets in transformers' terms, since timm itself needs torchvision."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

BLOCKS = {
    "resnet18": ("basic", (2, 2, 2, 2)),
    "resnet34": ("basic", (3, 4, 6, 3)),
    "resnet50": ("bottleneck", (3, 4, 6, 3)),
    "resnet101": ("bottleneck", (3, 4, 23, 3)),
    "resnet152": ("bottleneck", (3, 8, 36, 3)),
}
LAYERS = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
NAME = re.compile(
    r"(?:layer(?P<stage>\d)\.(?P<block>\d+)\.)?(?:(?P<kind>conv|bn)(?P<place>\d)|downsample\.(?P<shortcut>[01]))\.(?P<tensor>\w+)"
)


def architecture(name: str) -> dict[str, Any]:
    if name not in BLOCKS:
        raise ValueError(f"it is timm's {name}, and of timm's networks only these are read: {', '.join(BLOCKS)}")
    kind, depths = BLOCKS[name]
    widths = [(64 if kind == "basic" else 256) << stage for stage in range(len(depths))]
    return {"model_type": "resnet", "layer_type": kind, "depths": list(depths), "hidden_sizes": widths}


def renamed(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without the classifier."""
    return {_name(parts): tensor for name, tensor in weights.items() if (parts := NAME.fullmatch(name))}


def _name(parts: re.Match[str]) -> str:
    if parts["stage"] is None:
        module = "embedder.embedder"
    else:
        within = "shortcut" if parts["shortcut"] else f"layer.{int(parts['place']) - 1}"
        module = f"encoder.stages.{int(parts['stage']) - 1}.layers.{parts['block']}.{within}"
    return f"{module}.{LAYERS[parts['kind'] or parts['shortcut']]}.{parts['tensor']}"
