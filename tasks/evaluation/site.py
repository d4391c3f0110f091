"""Measuring models at a site. Only sums and counts leave it."""

from collections.abc import Callable

import torch

from jepaflow.configs.section import Value
from jepaflow.configs.sharding import ShardingConfig
from jepaflow.models.objectives.base import Objective
from jepaflow.tasks.data.prepared import SiteData, Target
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.agreement import MAX_SAMPLES, agreement_sums, embed_versions
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.cell_size import as_sent, whole_cells
from jepaflow.tasks.evaluation.held_out import held_out_sums
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.spectral.measures import cka_sums, count_sketch, spectral_sums
from jepaflow.tasks.evaluation.spectral.recoverability import recoverability_sums
from jepaflow.tasks.federation.update import Tensors
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.sharding.tensors import add_prefixes

# Sums are read once, and can be computed again.
SCRATCH_LAYOUT = ShardingConfig(shards=1, parity=0)


class EvaluationRequest(Value):
    """Recoverability is measured for `targets`, if there are any.

    `readouts` are tensors in the scratch store that the coordinator has for the job, such as the heads to score.
    A `nonce` makes a secure site's masks for this job.
    """

    candidate: Candidate
    site: SiteData
    samples: int
    targets: tuple[Target, ...] = ()
    threads: int
    scratch: str
    readouts: str | None = None
    nonce: str | None = None


class ComparisonRequest(Value):
    """`retrieval` is what decides where another site, or the coordinator, runs release 0.1.0."""

    ours: EvaluationRequest
    theirs: EvaluationRequest
    retrieval: bool = True
    nonce: str | None = None

    @property
    def site(self) -> SiteData:
        return self.ours.site

    @property
    def scratch(self) -> str:
        return self.ours.scratch


class Sums(Value):
    """A reference into the scratch store."""

    site: str
    ref: str


def evaluate_site(request: EvaluationRequest, heartbeat: Callable[[], None]) -> Sums:
    torch.set_num_threads(request.threads)
    candidate, site, pool = request.candidate, request.site, _held_out(request)
    (holdout,) = pool.parts
    objective = reporting(candidate.load(), heartbeat)
    held_out, agreement = as_sent(held_out_sums(objective, pool), site), _agreement(objective, request)
    spectral = spectral_sums(objective, holdout, candidate.config, pool.rows)
    sums = add_prefixes(held_out=held_out, agreement=agreement, spectral=spectral)
    if candidate.weights is None:
        if calibrated := candidate.calibrated_untrained([Samples(site.train)]):
            held_out = as_sent(held_out_sums(reporting(calibrated, heartbeat), pool), site)
            agreement = _agreement(calibrated, request)
        sums |= add_prefixes(calibrated=held_out, calibrated_agreement=agreement)
    if request.targets and not site.secure:  # which labels a site has in which fold would show
        recovery = recoverability_sums(objective, holdout, request.targets, candidate.config, pool.rows, site.fewest)
        sums |= add_prefixes(recovery=recovery)
    return Sums(site=request.site.name, ref=Store(request.scratch).put(sums, SCRATCH_LAYOUT))


def compare_at_site(request: ComparisonRequest, heartbeat: Callable[[], None]) -> Sums:
    torch.set_num_threads(request.ours.threads)
    sums: Tensors = {}
    embeddings, width = [], request.ours.candidate.config.spectral.max_features
    for side, part in (("ours", request.ours), ("theirs", request.theirs)):
        objective, pool = reporting(part.candidate.load(), heartbeat), _held_out(part)
        sums |= add_prefixes(**{f"{side}_agreement": _agreement(objective, part)})
        if request.retrieval:
            sums |= add_prefixes(**{side: as_sent(held_out_sums(objective, pool), part.site)})
        embeddings.append(count_sketch(torch.from_numpy(pool.embed(objective.embedder())), width).numpy())
    sums |= add_prefixes(cka=cka_sums(*embeddings))
    return Sums(site=request.site.name, ref=Store(request.scratch).put(sums, SCRATCH_LAYOUT))


def _agreement(objective: Objective, request: EvaluationRequest) -> Tensors:
    pool = _held_out(request.model_copy(update={"samples": min(request.samples, MAX_SAMPLES)}))
    versions = embed_versions(objective.embedder(), pool, request.candidate.spec.rate)
    return agreement_sums(versions, pool.column(lambda samples: samples.groups), request.site)


def _held_out(request: EvaluationRequest) -> Pool:
    site = request.site
    return Pool.of([Samples(site.holdout)], whole_cells(request.samples, site.holdout.count, site.fewest))


def reporting(objective: Objective, heartbeat: Callable[[], None]) -> Objective:
    """Whatever measures it, each batch through it sends a heartbeat."""
    first_layer = next(module for module in objective.embedder().modules() if list(module.parameters(recurse=False)))
    for module in (objective, first_layer):
        module.register_forward_hook(lambda *_: heartbeat())
    return objective
