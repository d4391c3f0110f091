"""Scores by group, and whether one model's beat another's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
# Each fold's head is fitted on the other folds' samples, so their scores are not independent (Bates, Hastie and
# Tibshirani, 2023). For a head that is all noise, that about doubles the variance. The excess halves where the labels
# times the squared lead over chance reach the second figure. Both were set by benchmarks/gate_error_rates.py.
MAX_EXCESS_VARIANCE = 1.5
HALVING_LABELS = 100
# Each class gets one more sample, whose score lies this far from its mean, so that five right out of five leave doubt.
# It gives about Agresti and Coull's variance. For that, a group counts as no more samples than the second figure.
PRIOR_DEVIATION = 0.6
MAX_COUNTED_IN_GROUP = 10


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

    def interval(self, other_variance: float = 0.0) -> tuple[float, float]:
        """The mean ± t · its standard error from a bootstrap over groups. Student's t keeps few groups honest.

        `other_variance` is what the mean owes to anything but the choice of samples.
        """
        count = len(self.groups)
        if count < 2:
            return math.nan, math.nan
        generator = np.random.default_rng(0)
        if count > MAX_RESAMPLED:
            spread = float(np.linalg.norm(self.sums - self.mean * self.counts)) / self.samples
        else:
            draws = generator.integers(count, size=(RESAMPLES, count))
            spread = float(np.std(self.sums[draws].sum(1) / self.counts[draws].sum(1)))
        reach = _student(count - 1) * math.sqrt(spread**2 * count / (count - 1) + other_variance)
        return self.mean - reach, self.mean + reach

    def share_interval(self, other_variance: float = 0.0) -> tuple[float, float]:
        """For an accuracy: Wilson's interval, at the number of independent samples that the bootstrap implies.

        It stays within 0 and 1, and does not shrink to nothing when every answer was right.
        """
        low, high = self.interval(other_variance)
        if math.isnan(low):
            return low, high
        share, reach = self.mean, (high - low) / 2
        if reach < 1e-6:
            return _wilson(share, _student(len(self.groups) - 1) ** 2 / len(self.groups))
        return _wilson(share, reach**2 / (share * (1 - share)))


def _student(freedom: float) -> float:
    return float(special.stdtrit(freedom, (1 + CONFIDENCE) / 2))


def _wilson(share: float, pull: float) -> tuple[float, float]:
    """`pull` is t² over the number of independent samples."""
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


@dataclass(frozen=True)
class ClassScores:
    """Cross-validated scores in which every class weighs the same. A number has one class.

    Each row sums some samples of one fold, group and class. A `share`, such as a recall, is better when higher.
    """

    folds: np.ndarray
    groups: np.ndarray
    classes: np.ndarray
    sums: np.ndarray
    counts: np.ndarray
    share: bool

    COLUMNS = ("folds", "groups", "classes", "sums", "counts")

    @classmethod
    def joined(cls, parts: Sequence["ClassScores"]) -> "ClassScores":
        columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in cls.COLUMNS}
        return cls(**columns, share=parts[0].share)

    def __getitem__(self, rows: np.ndarray) -> "ClassScores":
        return replace(self, **{name: getattr(self, name)[rows] for name in self.COLUMNS})

    @property
    def samples(self) -> int:
        return int(self.counts.sum())

    @property
    def mean(self) -> float:
        means = [mean for mean, _ in self.by_class().values()]
        return float(np.mean(means)) if means else math.nan

    def by_class(self) -> dict[int, tuple[float, int]]:
        """The mean and the number of samples, for each class that was scored."""
        sums, counts = np.bincount(self.classes, self.sums), np.bincount(self.classes, self.counts)
        return {int(each): (float(sums[each] / counts[each]), int(counts[each])) for each in np.flatnonzero(counts)}

    def unweighted(self) -> Scores:
        return Scores.of(self.groups, self.sums, self.counts)

    def interval(self) -> tuple[float, float]:
        mean, reach = self.mean, self._reach(self.mean)
        return max(0.0, mean - reach), min(mean + reach, 1.0 if self.share else math.inf)

    def gain_over(self, theirs: "ClassScores", metric: str) -> Gain:
        """Over the groups that both scored."""
        ours, theirs = self[np.isin(self.groups, theirs.groups)], theirs[np.isin(theirs.groups, self.groups)]
        # Their rows enter with no samples of their own, so each group's sum becomes a difference.
        difference = ClassScores.joined([ours, replace(theirs, sums=-theirs.sums, counts=0 * theirs.counts)])
        gain = (ours.mean - theirs.mean) * (1 if self.share else -1)
        reach = difference[np.isin(difference.classes, ours.classes)]._reach((ours.mean + theirs.mean) / 2)
        return Gain(
            metric=metric,
            higher_is_better=self.share,
            ours=ours.mean,
            theirs=theirs.mean,
            gain=gain,
            interval=(gain - reach, gain + reach),
            samples=ours.samples,
            groups=len(np.unique(ours.groups)),
        )

    def _reach(self, score: float) -> float:
        """t · the mean's standard error, linearised by group. A rare class lowers t's freedom, by Satterthwaite."""
        groups, group = np.unique(self.groups, return_inverse=True)
        if len(groups) < 2:
            return math.nan
        classes, place = np.unique(self.classes, return_inverse=True)
        cells, cell = np.unique(group * len(classes) + place, return_inverse=True)
        group, place = np.divmod(cells, len(classes))
        sums, counts = np.bincount(cell, self.sums), np.bincount(cell, self.counts)
        sizes, members = np.bincount(place, counts), np.bincount(place)
        freedom = np.maximum(members - 1, 1)
        residuals = sums - (np.bincount(place, sums) / sizes)[place] * counts
        influence = residuals * (np.sqrt(members / freedom) / sizes)[place]
        counted = np.minimum(sizes, MAX_COUNTED_IN_GROUP * members)
        prior = self.share * (PRIOR_DEVIATION / counted) ** 2
        variance = np.square(np.bincount(group, influence)).sum() + prior.sum()
        if not variance:
            return 0.0
        parts = np.bincount(place, influence**2) + prior
        t = _student(min(len(groups) - 1, parts.sum() ** 2 / (parts**2 / freedom).sum()))
        lead = max(0.0, (score * len(classes) - 1) / (len(classes) - 1)) if len(classes) > 1 else 1.0
        labels = len(classes) / (1 / counted).mean()  # as many balanced labels would tell as much
        excess = MAX_EXCESS_VARIANCE / (1 + (labels * lead**2 / HALVING_LABELS) ** 2)
        return t * math.sqrt(variance * (1 + excess)) / len(classes)
