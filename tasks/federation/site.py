"""A site's round: a function of the weights, its data and private state, the config, seed, site and round."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from jepaflow.configs.section import Value
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.batch import SampleSource
from jepaflow.models.objectives.base import Objective, Role, names_with_role
from jepaflow.models.seeding import seed_for
from jepaflow.tasks.data.prepared import SiteData
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.federation.injection import claimed_samples, corrupt, distorted, failing, repeated, site_faults
from jepaflow.tasks.federation.update import Claim, Tensors, Update, pack, sent_layout
from jepaflow.tasks.run.description import Run, load_run
from jepaflow.tasks.run.executor import SiteFailure
from jepaflow.tasks.run.jobs import Heartbeat
from jepaflow.tasks.run.journal import SiteReply, SiteRequest, Verdict
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.sharding.tensors import add_prefixes, strip_prefix
from jepaflow.tasks.training.assembly import Seeds, assemble
from jepaflow.tasks.training.device import keep_freed_memory
from jepaflow.tasks.training.distributed.ranks import RankContext, RankFailure, lead
from jepaflow.tasks.training.injection.registry import TRAINING_FAULTS
from jepaflow.tasks.training.labelled import LabelledSamples
from jepaflow.tasks.training.loop import Proximal, Training
from jepaflow.tasks.training.recorded import Recorded, train_recorded


@dataclass(frozen=True)
class LocalResult:
    """`kept` is the private state, but for compression's residual, which is as the round found it."""

    update: Update
    kept: Tensors
    residual: Tensors
    recorded: Recorded


class _RankRequest(Value):
    run: Run
    request: SiteRequest


def train_site(request: SiteRequest, heartbeat: Heartbeat) -> SiteReply:
    began = time.monotonic()
    folder = RunFolder(Path(request.run_folder))
    run = load_run(folder)
    faults = site_faults(run, request.site, request.round)
    result = train_locally(run, request, failing(heartbeat, faults, request.attempt, run.local_steps))
    trace = folder.trace(request.site, request.round)
    trace.parent.mkdir(parents=True, exist_ok=True)
    result.recorded.trace.save(trace)
    reply = SiteReply(site=request.site, attempt=request.attempt, metrics=result.recorded.metrics)
    if result.recorded.error:
        return reply.model_copy(update={"failure": Verdict(reason="error", evidence=result.recorded.error)})

    claim = Claim(
        run=folder.id,
        site=request.site,
        round=request.round,
        attempt=request.attempt,
        base=request.weights,
        samples=claimed_samples(run.data.sites[request.site].train.count, faults),
    )
    config, store = run.config, Store(str(folder.store))
    sent, residual = pack(distorted(result.update, faults, config.seed, request), result.residual, config.federation)
    update = store.put(repeated(sent, faults, store, request), sent_layout(config), claim.metadata())
    corrupt(store, update, faults)
    state = Store(str(folder.site_store(request.site))).put(
        result.kept | add_prefixes(residual=residual), config.sharding
    )
    return reply.model_copy(update={"update": update, "state": state, "seconds": time.monotonic() - began})


def train_locally(run: Run, request: SiteRequest, heartbeat: Heartbeat) -> LocalResult:
    """Train without storing anything, as the audit's replay does too."""
    ranks = run.environment.ranks
    message = _RankRequest(run=run, request=request).model_dump_json() if ranks > 1 else ""
    try:
        return _train(run, request, heartbeat, lead(f"{__name__}:follow_round", message, ranks, heartbeat))
    except RankFailure as failure:
        raise SiteFailure("crash" if failure.died else "error", str(failure)) from None


def follow_round(message: str, rank_context: RankContext) -> str | None:
    """The same round in a rank other than 0."""
    given = _RankRequest.model_validate_json(message)
    return _train(given.run, given.request, lambda: None, rank_context).recorded.error


def _train(run: Run, request: SiteRequest, heartbeat: Heartbeat, rank_context: RankContext) -> LocalResult:
    folder, config, site = RunFolder(Path(request.run_folder)), run.config, run.data.sites[request.site]
    torch.set_num_threads(run.environment.threads)
    keep_freed_memory()
    torch.manual_seed(seed_for(config.seed, "dropout", request.site, request.round))
    weights = Store(str(folder.store)).get(request.weights).tensors
    state = Store(str(folder.site_store(request.site))).get(request.state).tensors if request.state else {}

    objective = run.untrained().to(rank_context.device(run.environment.device))
    objective.load_state_dict({**weights, **strip_prefix(state, "local")})
    samples, holdout = _samples(run, site)
    training = _site_training(run, request, objective, samples, heartbeat)
    training.optimizer.load_state(strip_prefix(state, "optimizer"))
    faults = [
        injection
        for injection in config.inject
        if injection.fault in TRAINING_FAULTS and injection.applies_to(request.site, site.name, request.round)
    ]
    steps = range((request.round - 1) * run.local_steps, request.round * run.local_steps)
    with rank_context.sharing(objective):
        recorded = train_recorded(training, steps, config, faults, samples, holdout)

    trained, roles = objective.weights(), objective.roles()
    local = {name: trained[name] for name in names_with_role(roles, Role.LOCAL)}
    kept = add_prefixes(optimizer=training.optimizer.state(), local=local)
    return LocalResult(Update.between(weights, trained, roles), kept, strip_prefix(state, "residual"), recorded)


def _samples(run: Run, site: SiteData) -> tuple[SampleSource, SampleSource]:
    """Those to train on, and the held-out ones."""
    if run.labels:
        return LabelledSamples(site, run.labels, held_out=False), LabelledSamples(site, run.labels, held_out=True)
    return Samples(site.train), Samples(site.holdout)


def _site_training(
    run: Run, request: SiteRequest, objective: Objective, samples: SampleSource, heartbeat: Heartbeat
) -> Training:
    config, site = run.config, request.site
    seeds = Seeds(
        order=seed_for(config.seed, "order", site),
        views=seed_for(config.seed, "views", site, request.round),
        submission=seed_for(config.seed, "submission", site),
    )
    total_steps, precision = config.federation.rounds * run.local_steps, run.environment.precision
    training = assemble(
        config, objective, run.data.spec, samples, total_steps, seeds, precision=precision, heartbeat=heartbeat
    )
    strength = config.federation.proximal
    return replace(training, add_penalty_gradients=Proximal(objective, strength)) if strength else training
