"""The minimum cell size: no sum that leaves a site, nor the difference of two, is over very few samples."""

import numpy as np
import torch

from jepaflow.tasks.data.cache.hashing import key_of
from jepaflow.tasks.data.prepared import SiteData
from jepaflow.tasks.evaluation.scores import Scores
from jepaflow.tasks.federation.update import Tensors


def whole_cells(wanted: int, available: int, fewest: int) -> int:
    """How many of an ordered set to take, so that any two such takes differ by none or by a whole cell."""
    if available < fewest:
        return 0
    taken = max(1, wanted // fewest) * fewest
    return available if available - taken < fewest else taken


def in_large_cell(traits: np.ndarray, fewest: int) -> np.ndarray:
    """Which samples may be summed, given all that the sums tell apart: `traits` is [N, T], such as fold and class.

    Those that share their traits with too few others may not. A sum over all N would give these away, so they are
    made a whole cell as well.
    """
    _, kind, counts = np.unique(traits, axis=0, return_inverse=True, return_counts=True)
    kept = counts >= fewest
    if kept.any() and 0 < counts[~kept].sum() < fewest:
        kept[np.where(kept, counts, len(traits)).argmin()] = False
    return kept[kind.reshape(-1)]


def as_sent(tensors: Tensors, site: SiteData) -> Tensors:
    """A group's key is a hash of its name, and a group may be one sample. So a site that withholds small sums joins
    groups into buckets, and numbers those. The same samples give the same buckets, so two models' scores still pair."""
    if site.fewest == 1:
        return tensors
    counts = tensors["counts"].numpy()
    buckets = np.array(
        [key_of(f"{site.name} {bucket}".encode()) for bucket in buckets_of(counts, site.fewest)], np.int64
    )
    scores = Scores.of(buckets, tensors["sums"].numpy(), counts)
    return tensors | {name: torch.from_numpy(column) for name, column in vars(scores).items()}


def buckets_of(counts: np.ndarray, fewest: int) -> list[int]:
    """Numbers runs of neighbours so that each run counts at least `fewest`; all are -1 if the total is less."""
    buckets, full, size = [], 0, 0
    for count in counts:
        buckets.append(full)
        size += count
        if size >= fewest:
            full, size = full + 1, 0
    return [min(bucket, full - 1) for bucket in buckets]
