"""What a run's labels add to the champion's, and whether a head that was refitted on them is measurably worse."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.evaluation.head_scores import HeadScore
from jepaflow.tasks.evaluation.scores import Gain, measurable

Predicts = Mapping[str, tuple[str, ...]]

# With a smaller share of the champion's labels, a new head on its encoder would be worse than the one that it serves.
MIN_SHARE_OF_LABELS = 0.8
# A new class takes some samples from the classes that it resembles. The gate's error rates call 2 points "worse".
MAX_LOSS_TO_NEW_CLASS = 0.02
# With half of its labels hard cases, a head keeps about 0.75 of its lead over chance; with half of them wrong, 0.5.
MIN_SHARE_OF_LEAD = 0.6


@dataclass(frozen=True)
class Score:
    metric: str
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class HeadRecord:
    """What a version's heads predict, and what its run knew of the first: the number of `labels`, and its `score`.

    `fingerprint` is of all the labels. A version from release 0.1.0 has only `predicts`.
    """

    predicts: Predicts = field(default_factory=dict)
    labels: int = 0
    fingerprint: str = ""
    score: Score | None = None

    @property
    def target(self) -> str:
        return next(iter(self.predicts))

    def lacks(self, other: Predicts) -> list[str]:
        """The labels of `other`, and the classes of the rest, that these heads do not know."""
        shared = [target for target in other if target in self.predicts]
        classes = [name for target in shared for name in other[target] if name not in self.predicts[target]]
        labels = [target for target in other if target not in shared]
        return [*(f"the label {name!r}" for name in labels), *(f"the class {name!r}" for name in classes)]


def updates_labels(data: PreparedData, champion: HeadRecord) -> bool:
    """Whether these are the champion's labels, added to or corrected, rather than the same, fewer or another task's."""
    targets = {target.name: target for target in data.targets}
    if not targets or data.labels_fingerprint == champion.fingerprint or not targets.keys() >= champion.predicts.keys():
        return False
    if not champion.predicts:
        return True
    target, classes = targets[champion.target], champion.predicts[champion.target]
    kept = len(set(classes) & set(target.classes))
    # A class may go when its labels are corrected, but not because they were left out.
    share = MIN_SHARE_OF_LABELS if kept == len(classes) else 1
    same_task = bool(classes) == bool(target.classes) and 2 * kept >= len(classes)
    return same_task and target.labelled >= share * champion.labels


def score_on(head: HeadScore, classes: tuple[str, ...]) -> Score:
    """A balanced accuracy over some of the classes only, with as wide an interval as the whole has."""
    recalls = [recall for name, recall in head.by_class.items() if name in classes]
    shift = float(np.mean(recalls)) - head.value if head.metric == "balanced_accuracy" and recalls else 0.0
    return Score(head.metric, head.value + shift, head.interval[0] + shift, head.interval[1] + shift)


def has_dropped(now: Score, then: Score | None) -> bool:
    """The two are on different labels, so only intervals that lie apart tell. Without a record, it may have."""
    if then is None:
        return True
    return now.metric == then.metric and (now.low > then.high if now.metric == "mae" else now.high < then.low)


def has_lost_its_lead(now: Score, then: Score | None, classes: int) -> bool:
    """The champion's own head fails on such labels too, so comparing the two on them shows nothing."""
    return bool(then and classes and now.high - 1 / classes < MIN_SHARE_OF_LEAD * (then.value - 1 / classes))


def is_loss(gain: Gain, *, new_classes: bool) -> bool:
    return measurable(gain) and gain.interval[1] < -MAX_LOSS_TO_NEW_CLASS * new_classes
