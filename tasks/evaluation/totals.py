"""The sites' sums under secure aggregation: in a form that can be added while masked, and back again from the total.

A job's tensors come in groups that share a prefix. Moments about a mean become moments about zero, and scores by group
become a table with a fixed number of buckets. All else is a plain sum already.
"""

import hmac
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, ComparisonRequest, EvaluationRequest, Sums
from jepaflow.tasks.federation.update import Tensors
from jepaflow.tasks.run.executor import Executor, ask_each
from jepaflow.tasks.run.masking import new_nonce, unmasked_total
from jepaflow.tasks.sharding.store import Store

# Groups are dealt into so many buckets, at every site alike. An interval from 32 is 4% wider than one from many.
BUCKETS = 32
WHOLE_NUMBERS = ("count", "first_width")

Request = TypeVar("Request", EvaluationRequest, ComparisonRequest)


def ask_for_sums(executor: Executor, job: str, requests: Mapping[str, Request], quorum: float = 1.0) -> list[Sums]:
    """Each site's sums or, if they are masked, their total as if from one site."""
    requests = with_nonce(requests)
    return totalled(requests, ask_each(executor, job, requests, Sums, quorum))


def with_nonce(requests: Mapping[str, Request]) -> Mapping[str, Request]:
    """Sites mask their sums afresh for each job."""
    nonce = {"nonce": new_nonce()}
    return {name: each.model_copy(update=nonce) if each.site.secure else each for name, each in requests.items()}


def totalled(requests: Mapping[str, Request], replies: Sequence[Sums]) -> list[Sums]:
    if not (first := next(iter(requests.values()), None)) or not first.site.secure:
        return list(replies)
    store = Store(first.scratch)
    total = unmasked_total(store.get(reply.ref).tensors for reply in replies)
    for reply in replies:
        store.remove(reply.ref)
    return [Sums(site="", ref=store.put(from_additive(total, len(replies)), SCRATCH_LAYOUT))]


def additive(tensors: Tensors, table: tuple[int, int], secret: bytes) -> Tensors:
    """`table` is the most folds and classes that a score can have. `secret` hides which bucket a site's group is in."""
    found: Tensors = {}
    for prefix, group in _grouped(tensors).items():
        if "scatter" in group:
            group = _about_zero(group)
        elif "groups" in group:
            group = _as_table(group, table, secret)
        found |= {prefix + name: tensor for name, tensor in group.items()}
    return found


def from_additive(total: Tensors, sites: int) -> Tensors:
    found: Tensors = {}
    for prefix, group in _grouped(total).items():
        if "products" in group:
            group = _about_the_mean(group)
        elif "bucket_counts" in group:
            group = _from_table(group)
        elif "first_width" in group:  # the same at every site
            group["first_width"] = group["first_width"] / sites
        found |= {prefix + name: t.round().long() if name in WHOLE_NUMBERS else t for name, t in group.items()}
    return found


def _grouped(tensors: Tensors) -> dict[str, Tensors]:
    groups: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        prefix, dot, last = name.rpartition(".")
        groups[prefix + dot][last] = tensor
    return groups


def _about_zero(group: Tensors) -> Tensors:
    """Of `Moments`, whose scatter is a triangle, or of `HeadSums`, which have a weight."""
    weight, mean, scatter = group.get("weight", group["count"]), group["mean"], group["scatter"].double()
    rows, columns = torch.triu_indices(len(mean), len(mean))
    triangle = scatter[rows, columns] if "weight" in group else scatter
    found = {name: tensor for name, tensor in group.items() if name not in ("mean", "scatter")}
    found |= {"sum": weight * mean, "products": triangle + weight * mean[rows] * mean[columns]}
    return found | ({"cross": group["cross"] + group["totals"].outer(mean)} if "weight" in group else {})


def _about_the_mean(group: Tensors) -> Tensors:
    """A fold in which no site has a label is left out."""
    weight = group.get("weight", group["count"])
    mean = group["sum"] / weight.where(weight > 0, 1)
    rows, columns = torch.triu_indices(len(mean), len(mean))
    triangle = group["products"] - weight * mean[rows] * mean[columns]
    found = {name: tensor for name, tensor in group.items() if name not in ("sum", "products")} | {"mean": mean}
    if "weight" not in group:
        return found | {"scatter": triangle}
    scatter = torch.empty(len(mean), len(mean))
    scatter[rows, columns] = scatter[columns, rows] = triangle.float()
    cross = (group["cross"] - group["totals"].outer(mean)).float()
    return found | {"scatter": scatter, "cross": cross} if group["count"] else {}


def _as_table(group: Tensors, table: tuple[int, int], secret: bytes) -> Tensors:
    """Of `Scores`, or of `ClassScores`, which have folds and classes too."""
    keys = [hmac.digest(secret, str(key).encode(), "sha256")[0] % BUCKETS for key in group["groups"].tolist()]
    index, shape = [torch.tensor(keys, dtype=torch.int64)], [BUCKETS]
    if "folds" in group:
        index, shape = [*index, group["folds"].long(), group["classes"].long()], [BUCKETS, *table]

    def spread(column: Tensor) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64).index_put_(tuple(index), column.double(), accumulate=True)

    rest = {name: t for name, t in group.items() if name not in ("folds", "groups", "classes", "sums", "counts")}
    return rest | {"bucket_sums": spread(group["sums"]), "bucket_counts": spread(group["counts"])}


def _from_table(group: Tensors) -> Tensors:
    sums, counts = group.pop("bucket_sums"), group.pop("bucket_counts")
    index = counts.nonzero(as_tuple=True)
    places = dict(zip(("groups", "folds", "classes"), index, strict=False))
    return group | places | {"sums": sums[index], "counts": counts[index].round().long()}
