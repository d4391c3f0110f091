"""A round under secure aggregation: what a site masks, and the mean that the coordinator gets from the total."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from jepaflow.tasks.federation.aggregators.updates import form_of, in_form
from jepaflow.tasks.federation.screening.admission import unreadable, without_update
from jepaflow.tasks.federation.update import Tensors
from jepaflow.tasks.run.journal import Entry, SiteReply, Verdict
from jepaflow.tasks.run.masking import MasksRemain, unmasked_total
from jepaflow.tasks.sharding.store import ShardError, Store
from jepaflow.tasks.sharding.tensors import add_prefixes, strip_prefix

# Every site must mask the same names, so only these metrics are averaged.
METRICS = ("loss", "cosine", "effective_rank")


def contribution(update: Mapping[str, Tensor], samples: int, metrics: Mapping[str, float]) -> Tensors:
    """An update as `pack` gives it, weighted for FedAvg."""
    means = add_prefixes(metric={name: torch.tensor(metrics.get(name, math.nan)) for name in METRICS})
    weighted = {name: samples * tensor.double() for name, tensor in {**update, **means}.items()}
    return weighted | {"samples": torch.tensor(samples)}


def masked_entries(store: Store, replies: Sequence[SiteReply], samples: Sequence[int]) -> list[Entry]:
    """No single update can be judged, so all are accepted if their masks cancel. `samples` are by site."""
    entries = [_entry(store, reply, samples[reply.site]) for reply in replies]
    try:
        if all(entry.accepted for entry in entries):
            _means(store, entries)
    except MasksRemain as error:
        rejection = Verdict(reason="malformed", evidence=str(error))
        return [entry.model_copy(update={"rejection": rejection}) for entry in entries]
    return entries


def mean_update(store: Store, entries: Sequence[Entry], weights: Mapping[str, Tensor]) -> Tensors:
    """Deltas and buffers by name. One that was out of range at any site is NaN, so the round is rolled back."""
    means = _means(store, entries)
    update = strip_prefix(means, "delta") | strip_prefix(means, "buffer")
    return in_form(update, form_of({name: weights[name] for name in update}, None))


def mean_metrics(store: Store, entries: Sequence[Entry]) -> dict[str, float]:
    metrics = strip_prefix(_means(store, entries), "metric")
    return {name: float(value) for name, value in metrics.items() if value.isfinite()}


def _entry(store: Store, reply: SiteReply, samples: int) -> Entry:
    if reply.update is None:
        return without_update(reply)
    try:
        rebuilt, manifest = store.verify(reply.update), store.manifest(reply.update)
    except ShardError as error:
        return unreadable(reply, error)
    return Entry(reply=reply, samples=samples, bytes_up=manifest.data_bytes, rebuilt=rebuilt)


def _means(store: Store, entries: Sequence[Entry]) -> Tensors:
    total = unmasked_total(store.get(str(entry.reply.update)).tensors for entry in entries)
    return {name: tensor / total["samples"] for name, tensor in total.items()}
