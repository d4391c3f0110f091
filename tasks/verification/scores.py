"""Scores by group, and whether one model's beat another's."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from jepaflow.configs.section import Value

CONFIDENCE = 0.95
RESAMPLES = 1000


@dataclass(frozen=True)
class Scores:
    """For each group (sorted), the sum of its samples' scores and their number."""

    groups: np.ndarray
    sums: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, groups: np.ndarray, sums: np.ndarray, counts: np.ndarray | None = None) -> "Scores":
        distinct, place = np.unique(groups, return_inverse=True)
        return cls(distinct, np.bincount(place, sums, len(distinct)), np.bincount(place, counts, len(distinct)))

    @classmethod
    def none(cls) -> "Scores":
        return cls(np.empty(0, np.int64), np.empty(0), np.empty(0))

    def __add__(self, other: "Scores") -> "Scores":
        columns = ((self.groups, other.groups), (self.sums, other.sums), (self.counts, other.counts))
        return Scores.of(*map(np.concatenate, columns))

    def only(self, groups: np.ndarray) -> "Scores":
        kept = np.isin(self.groups, groups)
        return Scores(self.groups[kept], self.sums[kept], self.counts[kept])

    @property
    def samples(self) -> int:
        return int(self.counts.sum())

    @property
    def mean(self) -> float:
        return float(self.sums.sum() / self.samples) if self.samples else math.nan

    def interval(self) -> tuple[float, float]:
        """The mean ± t · its standard error from a bootstrap over groups. Student's t keeps few groups honest."""
        count = len(self.groups)
        if count < 2:
            return math.nan, math.nan
        generator = np.random.default_rng(0)
        draws = (generator.integers(count, size=count) for _ in range(RESAMPLES))
        means = [self.sums[draw].sum() / self.counts[draw].sum() for draw in draws]
        error = float(np.std(means)) * math.sqrt(count / (count - 1))
        reach = float(special.stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * error
        return self.mean - reach, self.mean + reach


class Gain(Value):
    """How much better `ours` is than `theirs` on the same samples: positive is better, for any metric."""

    metric: str
    higher_is_better: bool
    ours: float
    theirs: float
    gain: float
    interval: tuple[float, float]
    samples: int
    groups: int


def paired_gain(metric: str, higher_is_better: bool, ours: Scores, theirs: Scores) -> Gain:
    ours, theirs = ours.only(theirs.groups), theirs.only(ours.groups)
    better_by = (ours.sums - theirs.sums) * (1 if higher_is_better else -1)
    difference = Scores(ours.groups, better_by, ours.counts)
    return Gain(
        metric=metric,
        higher_is_better=higher_is_better,
        ours=ours.mean,
        theirs=theirs.mean,
        gain=difference.mean,
        interval=difference.interval(),
        samples=ours.samples,
        groups=len(ours.groups),
    )
