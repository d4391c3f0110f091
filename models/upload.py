"""Copying to a GPU without waiting for the work that it has queued."""

from collections.abc import Sequence

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """So the CPU reads and augments the next batches while the GPU computes."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    # On MPS the source could be freed before it is read; towards the CPU, the result before it is written.
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


def as_index(places: Sequence[int] | Tensor, device: torch.device) -> Tensor:
    """Indexing by a list, or by a tensor on the CPU, would upload it and wait."""
    return upload(torch.as_tensor(places, dtype=torch.int64), device)
