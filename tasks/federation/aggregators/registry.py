"""Aggregators by name, or a user's own. Each is a pure function of (updates, config, buffers)."""

from collections.abc import Collection, Mapping

from torch import Tensor

from jepaflow.configs.federation import FederationConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.names import resolve
from jepaflow.configs.support.own_code import blamed, import_own, is_own, short_name
from jepaflow.tasks.federation.aggregators.updates import Updates, form_of, in_form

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


KEY = "federation.aggregator"
CONTRACT = "It is called with (updates, config, buffers), and must return a dict with an update's names and shapes."


def own_aggregator(updates: Updates, config: FederationConfig, buffers: Collection[str]) -> dict[str, Tensor]:
    """The user's function gets a list, which can be read twice, and no whole numbers, of which torch takes no mean."""
    sent = list(updates)
    form = form_of(sent[0][0], None)
    floats = [({name: t if t.is_floating_point() else t.double() for name, t in one.items()}, n) for one, n in sent]
    with blamed(KEY, config.aggregator, CONTRACT):
        merged = import_own(config.aggregator, KEY)(floats, config, buffers)
    for name, (shape, _) in form.items():
        found = merged.get(name) if isinstance(merged, Mapping) else None
        if not isinstance(found, Tensor) or found.shape != shape:
            raise InputError(f"{KEY}: {short_name(config.aggregator)} gave no {name!r} of {list(shape)}. {CONTRACT}")
    return in_form(merged, form)
