"""Two trained models, scored side by side: by their heads if there are labels, and otherwise without."""

from dataclasses import dataclass
from functools import cached_property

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
        sides = self.ours, self.theirs
        ours, theirs = validate_heads(sides, self.scratch, self.threads, self.executor, self.their_head)
        by_label = next((ours[target].gain_over(theirs[target]) for target in ours if target in theirs), None)
        return by_label if by_label and measurable(by_label) else self.label_free.gain()

    @cached_property
    def label_free(self) -> LabelFreeComparison:
        return LabelFreeComparison(self.ours, self.theirs, self.scratch, self.threads, self.executor)
