"""Two trained models, scored side by side: by their heads if there are labels, and otherwise without."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jepaflow.tasks.evaluation.cross_validation import Validated
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.evaluation.label_free import LabelFreeComparison, Side
from jepaflow.tasks.evaluation.probes import validate_heads
from jepaflow.tasks.evaluation.scores import Gain, measurable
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
        ours, theirs = self._heads
        by_label = next((ours[target].gain_over(theirs[target]) for target in ours if target in theirs), None)
        return by_label if by_label and measurable(by_label) else self.label_free.gain()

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
