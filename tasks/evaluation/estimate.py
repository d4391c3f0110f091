"""The score that is reported, where `suggest` chose some of the labels: typical samples would flatter it, and unsure
ones do the opposite."""

import math
from dataclasses import dataclass

import numpy as np

from jepaflow.tasks.evaluation.scores import ClassScores

# With fewer random labels, a class's recall from them alone would be further off than the choosing puts it.
MIN_RANDOM_IN_CLASS = 5


@dataclass(frozen=True)
class Estimate:
    """`value` rests on `samples` labels, of which `chosen` were not drawn at random."""

    value: float
    interval: tuple[float, float]
    samples: int
    chosen: int = 0

    @classmethod
    def of(cls, scores: ClassScores) -> "Estimate":
        return cls(scores.mean, scores.interval(), scores.samples)


def from_random_labels(everything: ClassScores, random: ClassScores, *, separable: bool) -> Estimate:
    """A class with enough `random` labels is scored on those alone, and any other on all of its labels. The interval
    then also takes in whatever those other classes' few random labels allow, taken together.

    An AUROC is not `separable`: it needs enough of both classes.
    """
    classes, counts = list(everything.by_class()), {place: count for place, (_, count) in random.by_class().items()}
    short = [place for place in classes if counts.get(place, 0) < MIN_RANDOM_IN_CLASS]
    short = classes if short and not separable else short
    enough, few = random[~np.isin(random.classes, short)], random[np.isin(random.classes, short)]
    mixed = ClassScores.joined([enough, everything[np.isin(everything.classes, short)]])
    if not short:
        return Estimate.of(mixed)
    if separable and everything.share:
        bounds = few.unweighted().share_interval()
    else:
        bounds = few.interval() if len(counts) == len(classes) else (math.nan, math.nan)
    if math.isnan(bounds[0]):
        bounds = (0.0, 1.0) if everything.share else mixed.interval()
    others = sum(mean for mean, _ in enough.by_class().values())
    low, high = ((others + len(short) * bound) / len(classes) for bound in bounds)
    interval = min(mixed.interval()[0], low), max(mixed.interval()[1], high)
    return Estimate(mixed.mean, interval, mixed.samples, mixed.samples - random.samples)
