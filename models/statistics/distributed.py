"""What the ranks of a torch.distributed group must share. Without a group, each function changes nothing."""

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor, distributed

from jepaflow.models.statistics.moments import Moments


def _in_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _gathered(tensor: Tensor) -> list[Tensor]:
    """Every rank's tensor, in rank order, on the CPU."""
    tensor = tensor.cuda() if distributed.get_backend() == "nccl" else tensor
    parts = [torch.empty_like(tensor) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, tensor)
    return [part.cpu() for part in parts]


def moments_across_ranks(moments: Moments) -> Moments:
    """The moments of all ranks' rows together, bit for bit the same on each. Ranks may hold unequal numbers."""
    if not _in_group():
        return moments
    own = torch.vstack([torch.full_like(moments.mean, moments.count), moments.mean, moments.scatter])
    return functools.reduce(operator.add, (Moments(int(part[0, 0]), part[1], part[2:]) for part in _gathered(own)))


def from_first_rank(value: int) -> int:
    return int(_gathered(torch.tensor([value]))[0]) if _in_group() else value


def sum_across_ranks(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the ranks, all in one message."""
    if not _in_group():
        return
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    distributed.all_reduce(flat)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view(tensor.shape))
