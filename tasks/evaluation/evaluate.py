"""Asking the sites to measure a model on their held-out samples, and merging their sums."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jepaflow.models.objectives.registry import objective_class
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.evaluation.agreement import Agreement
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.held_out import HeldOut, merge_held_out
from jepaflow.tasks.evaluation.scores import Scores
from jepaflow.tasks.evaluation.site import EvaluationRequest, Sums
from jepaflow.tasks.evaluation.spectral.measures import SpectralMeasures, spectral_measures
from jepaflow.tasks.evaluation.spectral.recoverability import Recoverability, recoverability
from jepaflow.tasks.federation.update import Tensors
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.sharding.tensors import strip_prefix

# Enough to follow a trend during training, at a small part of a round's cost.
PERIODIC_SAMPLES = 512
MAX_HELD_SUMS = 4


@dataclass(frozen=True)
class Evaluation:
    """`absent` are the sites that hold samples out and sent no sums. A site of 0.1.0 sends no `agreement`."""

    held_out: HeldOut
    spectral: SpectralMeasures
    recoverability: Recoverability | None
    retrieval: Scores
    absent: tuple[str, ...] = ()
    agreement: Agreement | None = None

    def scalars(self) -> dict[str, float]:
        held_out = {f"holdout/{name}": float(value) for name, value in self.held_out}
        if self.agreement and self.agreement.views.samples:
            held_out["holdout/neighbour_agreement"] = self.agreement.overall.mean
        return held_out | {f"spectral/{name}": value for name, value in self.spectral.scalars().items()}


def evaluation_requests(
    candidate: Candidate, data: PreparedData, samples: int, threads: int, scratch: str, *, recover: bool = False
) -> list[EvaluationRequest]:
    """One for each site that holds enough out; they share `samples` in proportion."""
    total = sum(site.holdout.count for site in data.sites)
    return [
        EvaluationRequest(
            candidate=candidate,
            site=site,
            samples=max(2, math.ceil(samples * site.holdout.count / total)),
            targets=data.targets if recover else (),
            threads=threads,
            scratch=scratch,
        )
        for site in data.sites
        if site.holdout.count >= site.fewest
    ]


def parts_of(store: Store, replies: Sequence[Sums], part: str) -> Iterator[Tensors]:
    return (strip_prefix(store.get(reply.ref).tensors, part) for reply in replies)


def merge_evaluation(
    candidate: Candidate, data: PreparedData, replies: Sequence[Sums], scratch: str, *, recover: bool = False
) -> Evaluation:
    store, config = Store(scratch), candidate.config
    threshold = objective_class(config).alignment_threshold
    # Each part is a pass over the sites. A few sites' sums stay in memory between the passes.
    read = functools.lru_cache(MAX_HELD_SUMS)(store.get) if len(replies) <= MAX_HELD_SUMS else store.get

    def parts(name: str, count: int | None = None) -> Iterator[Tensors]:
        return (strip_prefix(read(reply.ref).tensors, name) for reply in replies[:count])

    held_out, retrieval = merge_held_out(parts("held_out"), threshold)
    agreement = Agreement.merged(parts("agreement"))
    # Only the untrained baseline has a second form.
    if any(parts("calibrated", 1)):
        calibrated = merge_held_out(parts("calibrated"), threshold)
        held_out, retrieval = max((held_out, retrieval), calibrated, key=lambda form: form[1].mean)
        if agreement and (other := Agreement.merged(parts("calibrated_agreement"))):
            agreement = max(agreement, other, key=lambda form: form.overall.mean)
    names = [reply.site for reply in replies]
    spectral = spectral_measures(zip(names, parts("spectral"), strict=True))
    recovered = None
    if recover and data.targets and replies and not data.secure:
        recovered = recoverability(parts("recovery"), data.targets, config)
    for ref in {reply.ref for reply in replies}:
        store.remove(ref)
    absent = {site.name for site in data.sites if site.holdout.count and not site.secure}.difference(names)
    return Evaluation(held_out, spectral, recovered, retrieval, tuple(sorted(absent)), agreement)
