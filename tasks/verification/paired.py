"""Two trained models, scored side by side on samples that neither was trained on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jepaflow.tasks.evaluation.label_free import LabelFreeComparison, Side
from jepaflow.tasks.evaluation.probes import labelled_pool, one_blas_thread
from jepaflow.tasks.evaluation.ridge_probes import label_gain
from jepaflow.tasks.evaluation.scores import Gain, measurable, paired_gain
from jepaflow.tasks.evaluation.seen import touched, trained_on
from jepaflow.tasks.run.executor import Executor


@dataclass(frozen=True)
class PairedComparison:
    """Each side has the data as its model needs it, with a hold-out that neither model was trained on.

    `seen` is what their model was trained on, where that is known.
    """

    ours: Side
    theirs: Side
    seen: np.ndarray | None
    scratch: str
    threads: int
    executor: Executor

    def gain(self) -> Gain | None:
        """By the gate's label if enough of it is unseen, else without labels; None if that is not the same task."""
        if self.ours[1].readable:
            by_label = self._probe_gain()
        else:
            by_label = label_gain(*self.ours, *self.theirs, self.scratch, self.threads, self.executor)
        return by_label if by_label and measurable(by_label) else self.label_free.gain()

    @cached_property
    def label_free(self) -> LabelFreeComparison:
        return LabelFreeComparison(self.ours, self.theirs, self.scratch, self.threads, self.executor)

    def _probe_gain(self) -> Gain | None:
        """A probe may be fitted on any label, but cross-validation would also score samples that were trained on."""
        config, scores = self.ours[0].config.verification, []
        for model, data in (self.ours, self.theirs):
            pool, protocols = labelled_pool(data, config)
            if not protocols:
                return None
            protocol = protocols[0]
            if self.seen is None:
                unseen = pool.column(lambda samples: samples.held_out)
            else:
                seen = np.union1d(trained_on(self.ours[1]), self.seen)
                unseen = ~touched(pool.column(lambda samples: samples.ids), protocol.groups, seen)
            features = pool.embed(model.load().embedder())
            with one_blas_thread():
                scores.append(protocol.scored_only(unseen).scores(features, "few_label"))
        return paired_gain(protocol.few_label_metric, protocol.classify, *scores)
