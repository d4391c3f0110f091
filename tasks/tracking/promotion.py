"""Registering a model that passed the gate, and deciding whether it becomes the champion."""

from collections.abc import Sequence

import torch

from jepaflow.configs.own_code import short_name
from jepaflow.configs.workspace import RunFolder
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.federation.journal import RoundRecord
from jepaflow.tasks.federation.placement import Placement
from jepaflow.tasks.federation.run import Run
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.tracking.card import Embedding, ModelCard, Prediction, StoredModel
from jepaflow.tasks.tracking.champion import champion_version, crown, promotion_lock
from jepaflow.tasks.tracking.likeness import CHECKED_SAMPLES, made_up_samples
from jepaflow.tasks.tracking.registry import add_version, load_model
from jepaflow.tasks.tracking.results import Registration
from jepaflow.tasks.verification.candidate import Candidate, candidate_of
from jepaflow.tasks.verification.contest import Contender, Contest, contest
from jepaflow.tasks.verification.head import Head
from jepaflow.tasks.verification.pool import Pool
from jepaflow.tasks.verification.seen import seen_by
from jepaflow.tasks.verification.site import SCRATCH_LAYOUT


def register(
    folder: RunFolder, run: Run, last: RoundRecord, placement: Placement, heads: Sequence[Head]
) -> Registration:
    name, candidate = run.config.model_name, candidate_of(folder, run, last)
    stored = _as_stored(folder, run, last, candidate, tuple(heads))
    version = add_version(name, stored, _samples(run), folder.scratch)
    if run.config.registry.promote:
        result = _seek_alias(folder, run, version, _contender(stored, candidate), placement)
    else:
        result = Contest(won=False, reason="It passed the gate. registry.promote is off, so no alias moves.")
    return Registration(model_uri=f"models:/{name}/{version}", promoted=result.won, contest=result)


def _seek_alias(folder: RunFolder, run: Run, version: int, ours: Contender, placement: Placement) -> Contest:
    name = run.config.model_name
    with promotion_lock():
        while True:
            reigning = champion_version(name)
            if reigning in (None, version):
                result = Contest(won=True, reason="It passed the gate, and no other model holds the alias.")
            else:
                result = _challenge(folder, run, ours, f"models:/{name}/{reigning}", placement)
            if champion_version(name) == reigning:  # else another workspace, which the lock does not hold, moved it
                break
        if result.won:
            crown(name, version, "run", folder.id, result.reason)
    return result


def _challenge(folder: RunFolder, run: Run, ours: Contender, uri: str, placement: Placement) -> Contest:
    champion, scratch = load_model(uri), str(folder.scratch)
    weights = Store(scratch).put(champion.objective.weights(), SCRATCH_LAYOUT)
    card, device = champion.card, ours.model.device
    theirs = Candidate(config=card.config, spec=card.spec, device=device, store=scratch, weights=weights)
    result = contest(ours, _contender(champion, theirs), run.data, scratch, run.environment.threads, placement)
    return result.model_copy(update={"against": uri})


def _contender(stored: StoredModel, candidate: Candidate) -> Contender:
    return Contender(
        candidate, stored.card.holdout_rule, stored.seen, {head.target: head.classes for head in stored.heads}
    )


def _samples(run: Run) -> torch.Tensor:
    if not run.data.readable:
        return made_up_samples(run.data.spec)
    return next(Pool.of([Samples(site.holdout) for site in run.data.sites], CHECKED_SAMPLES).inputs())


def _as_stored(
    folder: RunFolder, run: Run, last: RoundRecord, candidate: Candidate, heads: tuple[Head, ...]
) -> StoredModel:
    objective = candidate.load().cpu()
    card = ModelCard(
        run_id=folder.id,
        objective=short_name(run.config.model.objective),
        encoder=short_name(run.config.model.encoder),
        pooling=objective.embedder().pooling,
        embeddings={
            name: Embedding(channels=embedder.channels, features=embedder.features)
            for name, embedder in objective.embedders().items()
        },
        predictions=tuple(Prediction(target=head.target, classes=head.classes) for head in heads),
        spec=run.data.spec,
        holdout_rule=run.data.holdout_rule,
        started_from=run.starting_point.source if run.starting_point else None,
        weights_hash=last.weights_hash,
        journal_head=last.hash,
        config=run.config,
    )
    return StoredModel(card, objective, heads, seen_by(folder, run))
