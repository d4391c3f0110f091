"""Keeping each sample in a crowd: no sum that leaves a site, nor the difference of two, is over very few."""

import numpy as np


def whole_crowds(wanted: int, available: int, fewest: int) -> int:
    """How many of an ordered set to take, so that any two such takes differ by none or by a crowd."""
    if available < fewest:
        return 0
    taken = max(1, wanted // fewest) * fewest
    return available if available - taken < fewest else taken


def in_a_crowd(traits: np.ndarray, fewest: int) -> np.ndarray:
    """Which samples may be summed, given all that the sums tell apart: `traits` is [N, T], such as fold and class.

    Those that share their traits with too few others may not. A sum over all N would give these away, so they are
    made a crowd as well.
    """
    _, kind, counts = np.unique(traits, axis=0, return_inverse=True, return_counts=True)
    kept = counts >= fewest
    if kept.any() and 0 < counts[~kept].sum() < fewest:
        kept[np.where(kept, counts, len(traits)).argmin()] = False
    return kept[kind.reshape(-1)]
