"""McMahan et al., 2017: Communication-Efficient Learning of Deep Networks from Decentralized Data."""

from collections.abc import Collection

import torch
from torch import Tensor

from jepaflow.configs.federation import FederationConfig
from jepaflow.tasks.federation.aggregators.updates import Form, Updates, form_of, in_form


def fedavg(updates: Updates, config: FederationConfig, buffers: Collection[str]) -> dict[str, Tensor]:
    """Σ nᵢ xᵢ / Σ nᵢ, summed in float64 as the updates come, so that memory does not grow with their number."""
    form: Form | None = None
    sums: dict[str, Tensor] = {}
    total = 0
    for update, samples in updates:
        if samples < 0:
            raise ValueError(f"an update claims {samples} samples")
        form = form_of(update, form)
        total += samples
        for name in form if samples else ():
            # Two steps: a fused multiply-add may round differently at the edges of each thread's share.
            term = update[name].detach().to(torch.float64, copy=True).mul_(float(samples))
            sums[name] = sums[name].add_(term) if name in sums else term
    if form is None or total == 0:
        raise ValueError("fedavg needs at least 1 update with samples")
    return in_form({name: value / float(total) for name, value in sums.items()}, form)
