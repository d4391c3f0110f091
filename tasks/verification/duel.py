"""Two trained models, scored side by side on samples that neither was trained on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.federation.asking import ask_each, quorum_for
from jepaflow.tasks.federation.placement import Placement
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.spectral.similarity import cka
from jepaflow.tasks.verification.candidate import Candidate
from jepaflow.tasks.verification.evaluation import evaluation_requests, parts_of
from jepaflow.tasks.verification.gate import measurable
from jepaflow.tasks.verification.held_out import MATCHING, merge_held_out
from jepaflow.tasks.verification.probes import labelled_pool, one_blas_thread
from jepaflow.tasks.verification.ridge_probes import label_gain
from jepaflow.tasks.verification.scores import Gain, paired_gain
from jepaflow.tasks.verification.seen import touched, trained_on
from jepaflow.tasks.verification.site import ComparisonRequest, Sums

Side = tuple[Candidate, PreparedData]


@dataclass(frozen=True)
class Duel:
    """Each side has the data as its model needs it, with a hold-out that neither model was trained on.

    `seen` is what their model was trained on, where that is known.
    """

    ours: Side
    theirs: Side
    seen: np.ndarray | None
    scratch: str
    threads: int
    placement: Placement

    def gain(self) -> Gain | None:
        """By the gate's label if enough of it is unseen, else by matching; None if that is not the same task."""
        (ours, data), (theirs, _) = self.ours, self.theirs
        if data.readable:
            by_label = self._probe_gain()
        else:
            by_label = label_gain(*self.ours, *self.theirs, self.scratch, self.threads, self.placement)
        if by_label and measurable(by_label):
            return by_label
        if not ours.has_objective_of(theirs):
            return None
        store = Store(self.scratch)
        matching = (merge_held_out(parts_of(store, self._sums, side), 0)[1] for side in ("ours", "theirs"))
        return paired_gain(MATCHING, True, *matching)

    def cka(self) -> float:
        return cka(parts_of(Store(self.scratch), self._sums, "cka"))

    @cached_property
    def _sums(self) -> list[Sums]:
        (ours, data), sides = self.ours, (self.ours, self.theirs)
        limit = ours.config.verification.max_samples
        parts = zip(*(evaluation_requests(*side, limit, self.threads, self.scratch) for side in sides), strict=True)
        requests = {one.site.name: ComparisonRequest(ours=one, theirs=other) for one, other in parts}
        return ask_each(self.placement, "compare", requests, Sums, quorum_for(ours.config, data))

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
