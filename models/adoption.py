"""Putting weights from elsewhere into a new objective."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from jepaflow.models.encoders.base import Encoder
from jepaflow.models.objectives.base import Objective

Weights = Mapping[str, Tensor]


def adopt(objective: Objective, weights: Weights) -> bool:
    """Load all of the objective if the weights are such a one's, and say so; otherwise its encoder.

    The encoder's weights may stand under any prefix. Raises ValueError, naming a tensor that does not fit.
    """
    if bad := [name for name, tensor in weights.items() if not tensor.float().isfinite().all()]:
        raise ValueError(f"{bad[0]} holds NaN or Inf")
    # Blocks that only now begin to train start unchanged.
    unchanged = {name: tensor for name, tensor in objective.state_dict().items() if ".encoder.changes." in name}
    if not _misfits(unchanged | dict(weights), objective.state_dict()):
        objective.load_state_dict(unchanged | dict(weights))
        return True
    encoder = objective.embedder().encoder
    wanted = encoder.state_dict()
    first = next(iter(wanted))
    prefixes = [name.removesuffix(first) for name in weights if f".{name}".endswith(f".{first}")]
    # Where there are an online and a target encoder, the one that embeds is the one called `encoder`.
    prefixes.sort(key=lambda prefix: not prefix.endswith("encoder."))
    options = [_under(weights, prefix) for prefix in prefixes] or [weights]
    found = min(options, key=lambda option: len(_misfits(option, wanted)))
    if misfits := _misfits(found, wanted):
        raise ValueError(misfits[0])
    parts = [part for part in encoder.modules() if isinstance(part, Encoder)]
    copies = [(other, part) for part in parts for other in objective.modules() if _is_copy(other, part)]
    encoder.load_state_dict(found)
    for other, part in copies:
        other.load_state_dict(part.state_dict())
    return False


def _under(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def _misfits(given: Weights, wanted: Weights) -> list[str]:
    return [
        *(
            f"{name} is {list(given[name].shape)}, where {list(tensor.shape)} is needed"
            for name, tensor in wanted.items()
            if name in given and given[name].shape != tensor.shape
        ),
        *(f"it has no {name}" for name in wanted if name not in given),
        *(f"there is no place for its {name}" for name in given if name not in wanted),
    ]


def _is_copy(other: nn.Module, part: nn.Module) -> bool:
    """An EMA target starts with the very weights of the encoder that it follows."""
    if other is part or type(other) is not type(part):
        return False
    ours, theirs = part.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
