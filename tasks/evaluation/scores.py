"""Scores by group, and whether one model's beat another's."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from jepaflow.configs.section import Value

CONFIDENCE = 0.95
RESAMPLES = 1000
# With more groups, the bootstrap's standard error is its limit, the linearised one, to within its own noise.
MAX_RESAMPLED = 1000
# Under these, a bootstrap's interval cannot be relied on.
MIN_SAMPLES = 30
MIN_GROUPS = 4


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
        if count > MAX_RESAMPLED:
            spread = float(np.linalg.norm(self.sums - self.mean * self.counts)) / self.samples
        else:
            draws = generator.integers(count, size=(RESAMPLES, count))
            spread = float(np.std(self.sums[draws].sum(1) / self.counts[draws].sum(1)))
        error = spread * math.sqrt(count / (count - 1))
        reach = float(special.stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * error
        return self.mean - reach, self.mean + reach

    def share_interval(self) -> tuple[float, float]:
        """For an accuracy: Wilson's interval, at the number of independent samples that the bootstrap implies.

        It stays within 0 and 1, and does not shrink to nothing when every answer was right.
        """
        low, high = self.interval()
        if math.isnan(low):
            return low, high
        share, t = self.mean, float(special.stdtrit(len(self.groups) - 1, (1 + CONFIDENCE) / 2))
        variance = ((high - low) / (2 * t)) ** 2
        independent = share * (1 - share) / variance if variance > 1e-12 else len(self.groups)
        pull = t**2 / independent
        reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
        return max(0.0, (share + pull / 2 - reach) / (1 + pull)), min(1.0, (share + pull / 2 + reach) / (1 + pull))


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

    def in_words(self) -> str:
        return f"By {self.metric}: {self.ours:.3f} against {self.theirs:.3f}"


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


def measurable(gain: Gain) -> bool:
    return gain.samples >= MIN_SAMPLES and gain.groups >= MIN_GROUPS
