"""Splitting the data: the held-out samples, the normalisation that the rest give, and simulated sites' shares."""

from collections.abc import Sequence

import numpy as np

from jepaflow.configs.federation import FederationConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.cache.hashing import unit_interval
from jepaflow.tasks.data.prepared import HoldoutRule

GROUP_PREFIX = "group:"
CONSTANT_BELOW = 1e-3  # std / mean: float32 rounding leaves up to this much spread in a constant channel


def held_out(table: np.ndarray, rule: HoldoutRule) -> np.ndarray:
    return unit_interval(table["group" if rule.key.startswith(GROUP_PREFIX) else "origin"]) < rule.share


def normalised(spec: InputSpec, moments: Sequence[np.ndarray]) -> InputSpec:
    """`moments` holds each site's [n, 2, channels] means of x and x²; only their sums and counts are merged."""
    mean, square = np.array([site.sum(0) for site in moments]).sum(0) / sum(map(len, moments))
    std = np.sqrt(np.maximum(square - mean**2, 0))
    std = np.where(std > CONSTANT_BELOW * mean, std, 1.0)
    return spec.model_copy(update={"mean": _rounded(mean), "std": _rounded(std)})


def _rounded(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.6g}") for value in values)


NO_CLASS = -1


def assign_sites(
    groups: np.ndarray, sides: np.ndarray, classes: np.ndarray, config: FederationConfig, seed: int
) -> np.ndarray:
    """Each sample's site. Every side (trained on, held out) of a class is cut in the same proportions."""
    sites, random = config.site_count, np.random.default_rng([seed, 0])
    if sites == 1:
        return np.zeros(len(groups), np.int64)
    _, first, member, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    group_class = np.full(len(sizes), NO_CLASS) if config.partition == "iid" else _commonest(member, classes)
    site_of = np.zeros(len(sizes), np.int64)
    order = random.permutation(len(sizes))
    order = order[np.argsort(group_class[order], kind="stable")]
    present, starts = np.unique(group_class[order], return_index=True)
    owners = _owners(present[present != NO_CLASS], sites, random) if config.partition == "by_class" else {}
    for label, members in zip(present, np.split(order, starts[1:]), strict=True):
        if label in owners:
            site_of[members] = owners[label]
            continue
        even = np.full(sites, 1 / sites)
        shares = random.dirichlet(np.full(sites, config.alpha)) if config.partition == "dirichlet" else even
        for side in np.unique(sides):
            here = members[sides[first[members]] == side]
            middles = (np.cumsum(sizes[here]) - sizes[here] / 2) / max(1, sizes[here].sum())
            site_of[here] = np.searchsorted(np.cumsum(shares)[:-1], middles)
    return site_of[member]


def _owners(classes: np.ndarray, sites: int, random: np.random.Generator) -> dict[int, int]:
    if len(classes) == 0:
        raise InputError(
            "federation.partition: by_class needs class labels, and the data has none. "
            "Set data.labels, or choose iid or dirichlet."
        )
    return {label: place % sites for place, label in enumerate(random.permutation(classes))}


def _commonest(member: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each group's commonest class."""
    result, known = np.full(member.max() + 1, NO_CLASS), ~np.isnan(classes)
    if known.any():
        width = int(classes[known].max()) + 1
        pairs, counts = np.unique(member[known] * width + classes[known].astype(np.int64), return_counts=True)
        pairs = pairs[np.argsort(-counts, kind="stable")]
        owners, first = np.unique(pairs // width, return_index=True)
        result[owners] = pairs[first] % width
    return result
