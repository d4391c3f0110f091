"""Two models compared without labels, on held-out samples that neither was trained on."""

from dataclasses import dataclass
from functools import cached_property

from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.evaluation.agreement import MAX_SAMPLES, Agreement
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.evaluate import evaluation_requests, parts_of
from jepaflow.tasks.evaluation.held_out import RETRIEVAL, merge_held_out
from jepaflow.tasks.evaluation.scores import Gain, paired_gain
from jepaflow.tasks.evaluation.site import ComparisonRequest, Sums
from jepaflow.tasks.evaluation.spectral.measures import cka
from jepaflow.tasks.evaluation.totals import ask_for_sums
from jepaflow.tasks.run.executor import Executor, quorum_for
from jepaflow.tasks.sharding.store import Store

Side = tuple[Candidate, PreparedData]
MASK_KEYS = ("target_blocks", "target_scale", "target_aspect", "context_scale", "mask_ratio", "log_uniform_frac")
# Neighbours are found within a site, so each is asked for this many on average.
MIN_SAMPLES_A_SITE = 64


@dataclass(frozen=True)
class LabelFreeComparison:
    ours: Side
    theirs: Side
    scratch: str
    threads: int
    executor: Executor

    def gain(self) -> Gain | None:
        """By the embeddings' neighbour agreement. A site of release 0.1.0 measures only retrieval through the
        projector or predictor, so then by that; None if it is not the same task for both."""
        store, sides = Store(self.scratch), ("ours", "theirs")
        ours, theirs = (Agreement.merged(parts_of(store, self._sums, f"{side}_agreement")) for side in sides)
        if ours and theirs:
            return ours.gain_over(theirs, self.ours[0].spec.kind)
        if not self.ours[0].has_objective_of(self.theirs[0]):
            return None
        retrieval = (merge_held_out(parts_of(store, self._sums, side), 0)[1] for side in sides)
        return paired_gain(f"{RETRIEVAL}, as a site's jepaflow is too old to compare embeddings", True, *retrieval)

    def gains_by_site(self) -> dict[str, Gain]:
        gains: dict[str, Gain] = {}
        for reply in (reply for reply in self._sums if reply.site):
            sums = (parts_of(Store(self.scratch), [reply], f"{side}_agreement") for side in ("ours", "theirs"))
            ours, theirs = map(Agreement.merged, sums)
            gains |= {reply.site: ours.overall_gain(theirs)} if ours and theirs else {}
        return gains

    def cka(self) -> float:
        return cka(parts_of(Store(self.scratch), self._sums, "cka"))

    @cached_property
    def _sums(self) -> list[Sums]:
        (ours, data), (theirs, _) = self.ours, self.theirs
        sides = (_with_augmentations_of(ours, theirs), data), self.theirs
        limit = max(min(MAX_SAMPLES, theirs.config.spectral.max_samples), MIN_SAMPLES_A_SITE * len(data.sites))
        parts = zip(*(evaluation_requests(*side, limit, self.threads, self.scratch) for side in sides), strict=True)
        requests = {
            one.site.name: ComparisonRequest(ours=one, theirs=other, retrieval=not data.readable)
            for one, other in parts
        }
        return ask_for_sums(self.executor, "compare", requests, quorum_for(ours.config, data))


def _with_augmentations_of(challenger: Candidate, champion: Candidate) -> Candidate:
    """Retrieval depends on the views and masks, so a challenger must not choose them."""
    model = challenger.config.model.model_copy(update={key: getattr(champion.config.model, key) for key in MASK_KEYS})
    config = challenger.config.model_copy(update={"views": champion.config.views, "model": model})
    return challenger.model_copy(update={"config": config})
