"""Which samples are held out, and the normalisation that the others give."""

from collections.abc import Sequence

import numpy as np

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
