"""Blanchard et al., 2017: Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent."""

from collections.abc import Collection

import numpy as np
from torch import Tensor

from jepaflow.configs.federation import FederationConfig
from jepaflow.tasks.federation.aggregators.mixing import mixed
from jepaflow.tasks.federation.aggregators.trimmed_mean import trimming
from jepaflow.tasks.federation.aggregators.updates import Stack, Updates, mean, stacked


def best_first(stack: Stack, tolerate: int) -> np.ndarray:
    """The sites, by the sum of squared distances to their n − f − 2 nearest others. Ties go to the earlier site."""
    scores = np.sort(stack.squared_distances(), axis=1)[:, 1 : stack.sites - tolerate - 1].sum(axis=1)
    return np.argsort(scores, kind="stable")


def multi_krum(updates: Updates, config: FederationConfig, buffers: Collection[str]) -> dict[str, Tensor]:
    """The mean of the n − f best deltas. Needs n ≥ 2f + 3.

    A good delta says nothing of the buffers that came with it, so those get the trimmed mean.
    """
    stack = mixed(stacked(updates, config, buffers), config)
    chosen = np.sort(best_first(stack, config.tolerate)[: stack.sites - config.tolerate])
    return stack.reduce(lambda rows: mean(rows[chosen]), trimming(config.tolerate))
