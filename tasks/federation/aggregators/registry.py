"""Aggregators by name. Each is a pure function of (updates, config, buffers)."""

from collections.abc import Collection

from torch import Tensor

from jepaflow.configs.federation import FederationConfig
from jepaflow.configs.names import resolve
from jepaflow.configs.own_code import is_own
from jepaflow.tasks.federation.aggregators.own import own_aggregator
from jepaflow.tasks.federation.aggregators.updates import Updates

AGGREGATORS = {
    "fedavg": "jepaflow.tasks.federation.aggregators.fedavg:fedavg",
    "median": "jepaflow.tasks.federation.aggregators.median:median",
    "trimmed_mean": "jepaflow.tasks.federation.aggregators.trimmed_mean:trimmed_mean",
    "multi_krum": "jepaflow.tasks.federation.aggregators.multi_krum:multi_krum",
}


def aggregate(updates: Updates, config: FederationConfig, buffers: Collection[str] = ()) -> dict[str, Tensor]:
    """One update from (update, sample count) pairs in site order. `buffers` hold values; the rest hold deltas.

    Every rule takes means of what the sites sent, entry by entry, so no variance can turn negative. The result has the
    updates' dtypes, and the same bits on any number of threads. Too few updates for the rule are a ValueError.
    """
    if is_own(config.aggregator):
        return own_aggregator(updates, config, buffers)
    return resolve(config.aggregator, AGGREGATORS, "federation.aggregator")(updates, config, buffers)
