"""Measuring models at a site. Only sums and counts leave it."""

from collections.abc import Callable

import torch

from jepaflow.configs.section import Value
from jepaflow.configs.sharding import ShardingConfig
from jepaflow.models.objectives.base import Objective
from jepaflow.tasks.data.prepared import SiteData, Target
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.federation.update import Tensors, joined, within
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.spectral.crowds import whole_crowds
from jepaflow.tasks.spectral.folding import folded
from jepaflow.tasks.spectral.recoverability import recoverability_sums
from jepaflow.tasks.spectral.similarity import cka_sums
from jepaflow.tasks.spectral.sums import spectral_sums
from jepaflow.tasks.verification.candidate import Candidate
from jepaflow.tasks.verification.group_scores import as_sent
from jepaflow.tasks.verification.held_out import held_out_sums
from jepaflow.tasks.verification.pool import Pool

# Sums are read once, and can be computed again.
SCRATCH_LAYOUT = ShardingConfig(shards=1, parity=0)


class EvaluationRequest(Value):
    """Recoverability is measured for `targets`, if there are any."""

    candidate: Candidate
    site: SiteData
    samples: int
    targets: tuple[Target, ...] = ()
    threads: int
    scratch: str


class ComparisonRequest(Value):
    ours: EvaluationRequest
    theirs: EvaluationRequest


class Sums(Value):
    """A reference into the scratch store."""

    site: str
    ref: str


def evaluate_site(request: EvaluationRequest, heartbeat: Callable[[], None]) -> Sums:
    torch.set_num_threads(request.threads)
    candidate, site, pool = request.candidate, request.site, _held_out(request)
    (holdout,) = pool.parts
    objective = reporting(candidate.load(), heartbeat)
    sums = joined(
        held_out=as_sent(held_out_sums(objective, pool), site),
        spectral=spectral_sums(objective, holdout, candidate.config, pool.rows),
    )
    if candidate.weights is None:
        calibrated = candidate.calibrated_twin([Samples(site.train)])
        sums |= joined(
            calibrated=as_sent(held_out_sums(reporting(calibrated, heartbeat), pool), site)
            if calibrated
            else within(sums, "held_out")
        )
    if request.targets:
        recovery = recoverability_sums(objective, holdout, request.targets, candidate.config, pool.rows, site.fewest)
        sums |= joined(recovery=recovery)
    return Sums(site=request.site.name, ref=Store(request.scratch).put(sums, SCRATCH_LAYOUT))


def compare_at_site(request: ComparisonRequest, heartbeat: Callable[[], None]) -> Sums:
    torch.set_num_threads(request.ours.threads)
    sums: Tensors = {}
    embeddings, width = [], request.ours.candidate.config.spectral.max_features
    for side, part in (("ours", request.ours), ("theirs", request.theirs)):
        objective, pool = reporting(part.candidate.load(), heartbeat), _held_out(part)
        sums |= joined(**{side: as_sent(held_out_sums(objective, pool), part.site)})
        embeddings.append(folded(torch.from_numpy(pool.embed(objective.embedder())), width).numpy())
    sums |= joined(cka=cka_sums(*embeddings))
    return Sums(site=request.ours.site.name, ref=Store(request.ours.scratch).put(sums, SCRATCH_LAYOUT))


def _held_out(request: EvaluationRequest) -> Pool:
    site = request.site
    return Pool.of([Samples(site.holdout)], whole_crowds(request.samples, site.holdout.count, site.fewest))


def reporting(objective: Objective, heartbeat: Callable[[], None]) -> Objective:
    """Whatever measures it, each batch through it is a sign of life."""
    first_layer = next(module for module in objective.embedder().modules() if list(module.parameters(recurse=False)))
    for module in (objective, first_layer):
        module.register_forward_hook(lambda *_: heartbeat())
    return objective
