"""Yin et al., 2018: Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates."""

from collections.abc import Collection

import numpy as np
from torch import Tensor

from jepaflow.configs.federation import FederationConfig
from jepaflow.tasks.federation.aggregators.mixing import mixed
from jepaflow.tasks.federation.aggregators.updates import Reduce, Updates, mean, stacked


def trimming(count: int) -> Reduce:
    """The mean without so many values at each end. NaN sorts last, so it is trimmed like any outlier."""
    # Adding zero turns −0 into +0: which of the two a sort puts first depends on the CPU.
    return lambda rows: mean(np.sort(rows, axis=0)[count : len(rows) - count]) + 0.0


def trimmed_mean(updates: Updates, config: FederationConfig, buffers: Collection[str]) -> dict[str, Tensor]:
    """For each entry, the mean without the f largest and the f smallest values. Needs n ≥ 2f + 1."""
    middle = trimming(config.tolerate)
    return mixed(stacked(updates, config, buffers), config).reduce(middle, middle)
