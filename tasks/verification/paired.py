"""Two trained models, scored side by side: by their heads if there are labels, and otherwise without."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jepaflow.tasks.evaluation.cross_validation import Validated
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.evaluation.head_validation import validate_heads
from jepaflow.tasks.evaluation.label_free import LabelFreeComparison, Side
from jepaflow.tasks.evaluation.scores import MIN_GROUPS, Gain, measurable
from jepaflow.tasks.run.executor import Executor


@dataclass(frozen=True)
class PairedComparison:
    """Each side has the data as its model needs it, with a hold-out that neither model was trained on.

    Both get new heads from the same labels, unless `their_head` is given.
    """

    ours: Side
    theirs: Side
    scratch: str
    threads: int
    executor: Executor
    their_head: Head | None = None

    def gain(self) -> Gain | None:
        """By the gate's label, cross-validated. With too few labels, without them; None if that cannot be done."""
        return Validated.gain_over(*self._deciding) if self._deciding else self.label_free.gain()

    def losses_by_site(self) -> dict[str, Gain]:
        """Where ours is significantly worse, by what `gain` goes by."""
        gains = Validated.gains_by_site(*self._deciding) if self._deciding else self.label_free.gains_by_site()
        return {site: gain for site, gain in gains.items() if gain.groups >= MIN_GROUPS and gain.interval[1] < 0}

    @cached_property
    def _deciding(self) -> tuple[Validated, Validated] | None:
        ours, theirs = self._heads
        pair = next(((ours[target], theirs[target]) for target in ours if target in theirs), None)
        return pair if pair and measurable(pair[0].gain_over(pair[1])) else None

    def gain_on(self, target: str, classes: Sequence[str]) -> Gain | None:
        """By one label; if `classes` are named, by their recalls alone."""
        if not all(target in side for side in self._heads):
            return None
        ours, theirs = (side[target] for side in self._heads)
        if classes and ours.fold_heads:
            places = np.flatnonzero(np.isin(ours.target.classes, classes))
            ours, theirs = (
                replace(each, scores=each.by_class[np.isin(each.by_class.classes, places)], metric="balanced_accuracy")
                for each in (ours, theirs)
            )
        return ours.gain_over(theirs)

    @cached_property
    def _heads(self) -> list[Mapping[str, Validated]]:
        return validate_heads((self.ours, self.theirs), self.scratch, self.threads, self.executor, self.their_head)

    @cached_property
    def label_free(self) -> LabelFreeComparison:
        return LabelFreeComparison(self.ours, self.theirs, self.scratch, self.threads, self.executor)
