"""Two models compared without labels, on held-out samples that neither was trained on."""

from dataclasses import dataclass
from functools import cached_property

from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.evaluate import evaluation_requests, parts_of
from jepaflow.tasks.evaluation.held_out import RETRIEVAL, merge_held_out
from jepaflow.tasks.evaluation.scores import Gain, paired_gain
from jepaflow.tasks.evaluation.site import ComparisonRequest, Sums
from jepaflow.tasks.evaluation.spectral.measures import cka
from jepaflow.tasks.run.executor import Executor, ask_each, quorum_for
from jepaflow.tasks.sharding.store import Store

Side = tuple[Candidate, PreparedData]


@dataclass(frozen=True)
class LabelFreeComparison:
    ours: Side
    theirs: Side
    scratch: str
    threads: int
    executor: Executor

    def gain(self) -> Gain | None:
        """By retrieval; None if that is not the same task for both."""
        if not self.ours[0].has_objective_of(self.theirs[0]):
            return None
        store = Store(self.scratch)
        retrieval = (merge_held_out(parts_of(store, self._sums, side), 0)[1] for side in ("ours", "theirs"))
        return paired_gain(RETRIEVAL, True, *retrieval)

    def cka(self) -> float:
        return cka(parts_of(Store(self.scratch), self._sums, "cka"))

    @cached_property
    def _sums(self) -> list[Sums]:
        (ours, data), (theirs, their_data) = self.ours, self.theirs
        # Both are shown the same views: milder ones would be easier to match.
        theirs = theirs.model_copy(update={"config": theirs.config.model_copy(update={"views": ours.config.views})})
        limit, sides = ours.config.verification.max_samples, (self.ours, (theirs, their_data))
        parts = zip(*(evaluation_requests(*side, limit, self.threads, self.scratch) for side in sides), strict=True)
        requests = {one.site.name: ComparisonRequest(ours=one, theirs=other) for one, other in parts}
        return ask_each(self.executor, "compare", requests, Sums, quorum_for(ours.config, data))
