"""Allouah et al., 2023: Fixing by Mixing: A Recipe for Optimal Byzantine ML under Heterogeneity."""

from dataclasses import replace

import numpy as np

from jepaflow.configs.federation import FederationConfig
from jepaflow.tasks.federation.aggregators.updates import Stack, mean


def mixed(stack: Stack, config: FederationConfig) -> Stack:
    """With `config.mixing`, each delta becomes the mean of the n − f nearest to it, itself included.

    Buffers are not mixed: no distance vouches for them, so one bad buffer would get into every site's.
    """
    if not config.mixing:
        return stack
    nearest = np.argsort(stack.squared_distances(), axis=1, kind="stable")[:, : stack.sites - config.tolerate]
    groups = np.sort(nearest, axis=1)
    deltas = {
        name: np.stack([mean(rows[group]).astype(rows.dtype) for group in groups])
        for name, rows in stack.deltas.items()
    }
    return replace(stack, deltas=deltas)
