"""Two trained models, scored side by side on samples that neither was trained on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.evaluate import evaluation_requests, parts_of
from jepaflow.tasks.evaluation.held_out import RETRIEVAL, merge_held_out
from jepaflow.tasks.evaluation.probes import labelled_pool, one_blas_thread
from jepaflow.tasks.evaluation.ridge_probes import label_gain
from jepaflow.tasks.evaluation.scores import Gain, measurable, paired_gain
from jepaflow.tasks.evaluation.seen import touched, trained_on
from jepaflow.tasks.evaluation.site import ComparisonRequest, Sums
from jepaflow.tasks.evaluation.spectral.similarity import cka
from jepaflow.tasks.run.executor import Executor, ask_each, quorum_for
from jepaflow.tasks.sharding.store import Store

Side = tuple[Candidate, PreparedData]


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
        """By the gate's label if enough of it is unseen, else by matching; None if that is not the same task."""
        (ours, data), (theirs, _) = self.ours, self.theirs
        if data.readable:
            by_label = self._probe_gain()
        else:
            by_label = label_gain(*self.ours, *self.theirs, self.scratch, self.threads, self.executor)
        if by_label and measurable(by_label):
            return by_label
        if not ours.has_objective_of(theirs):
            return None
        store = Store(self.scratch)
        matching = (merge_held_out(parts_of(store, self._sums, side), 0)[1] for side in ("ours", "theirs"))
        return paired_gain(RETRIEVAL, True, *matching)

    def cka(self) -> float:
        return cka(parts_of(Store(self.scratch), self._sums, "cka"))

    @cached_property
    def _sums(self) -> list[Sums]:
        (ours, data), sides = self.ours, (self.ours, self.theirs)
        limit = ours.config.verification.max_samples
        parts = zip(*(evaluation_requests(*side, limit, self.threads, self.scratch) for side in sides), strict=True)
        requests = {one.site.name: ComparisonRequest(ours=one, theirs=other) for one, other in parts}
        return ask_each(self.executor, "compare", requests, Sums, quorum_for(ours.config, data))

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
