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
from jepaflow.tasks.spectral.recoverability import recoverability_sums
from jepaflow.tasks.spectral.similarity import cka_sums
from jepaflow.tasks.spectral.sums import spectral_sums
from jepaflow.tasks.verification.candidate import Candidate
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
    candidate, holdout = request.candidate, Samples(request.site.holdout)
    objective = _reporting(candidate.load(), heartbeat)
    pool = Pool.of([holdout], request.samples)
    sums = joined(
        held_out=held_out_sums(objective, pool),
        spectral=spectral_sums(objective, holdout, candidate.config, pool.rows),
    )
    if candidate.weights is None:
        calibrated = candidate.calibrated_twin([Samples(request.site.train)])
        sums |= joined(
            calibrated=held_out_sums(_reporting(calibrated, heartbeat), pool)
            if calibrated
            else within(sums, "held_out")
        )
    if request.targets:
        sums |= joined(recovery=recoverability_sums(objective, holdout, request.targets, candidate.config, pool.rows))
    return Sums(site=request.site.name, ref=Store(request.scratch).put(sums, SCRATCH_LAYOUT))


def compare_at_site(request: ComparisonRequest, heartbeat: Callable[[], None]) -> Sums:
    torch.set_num_threads(request.ours.threads)
    sums: Tensors = {}
    embeddings = []
    for side, part in (("ours", request.ours), ("theirs", request.theirs)):
        objective, pool = (
            _reporting(part.candidate.load(), heartbeat),
            Pool.of([Samples(part.site.holdout)], part.samples),
        )
        sums |= joined(**{side: held_out_sums(objective, pool)})
        embeddings.append(pool.embed(objective.embedder()))
    sums |= joined(cka=cka_sums(*embeddings))
    return Sums(site=request.ours.site.name, ref=Store(request.ours.scratch).put(sums, SCRATCH_LAYOUT))


def _reporting(objective: Objective, heartbeat: Callable[[], None]) -> Objective:
    """Whatever measures it, each batch through it is a sign of life."""
    first_layer = next(module for module in objective.embedder().modules() if list(module.parameters(recurse=False)))
    for module in (objective, first_layer):
        module.register_forward_hook(lambda *_: heartbeat())
    return objective
