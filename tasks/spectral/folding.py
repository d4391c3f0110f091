"""Wide embeddings, folded to a width at which their moments are cheap to send and to decompose."""

import functools

import torch
from torch import Tensor
from torch.nn import functional


def folded(features: Tensor, width: int) -> Tensor:
    """[…, D] → […, min(D, width)]: a count sketch with even buckets. Inner products are kept in expectation."""
    if features.shape[-1] <= width:
        return features
    order, signs = (part.to(features.device) for part in _shuffle(features.shape[-1]))
    mixed = functional.pad((features * signs).index_select(-1, order), (0, -len(order) % width))
    return mixed.unflatten(-1, (-1, width)).sum(-2)


@functools.cache
def _shuffle(features: int) -> tuple[Tensor, Tensor]:
    """Not from the run's seed: every site, round and model is folded alike."""
    generator = torch.Generator().manual_seed(0)
    return torch.randperm(features, generator=generator), torch.randint(2, (features,), generator=generator) * 2.0 - 1
