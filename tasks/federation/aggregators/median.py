"""Yin et al., 2018: Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates."""

from collections.abc import Collection

from torch import Tensor

from jepaflow.configs.federation import FederationConfig
from jepaflow.tasks.federation.aggregators.mixing import mixed
from jepaflow.tasks.federation.aggregators.trimmed_mean import trimming
from jepaflow.tasks.federation.aggregators.updates import Updates, stacked


def median(updates: Updates, config: FederationConfig, buffers: Collection[str]) -> dict[str, Tensor]:
    """For each entry, the middle value, or the mean of the middle two. Needs n ≥ 2f + 1."""
    stack = mixed(stacked(updates, config, buffers), config)
    middle = trimming((stack.sites - 1) // 2)
    return stack.reduce(middle, middle)
