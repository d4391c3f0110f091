"""Registering a model that passed the gate, and deciding whether it becomes the champion."""

from jepaflow.configs.files import locked
from jepaflow.configs.workspace import RunFolder, Workspace
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.federation.journal import RoundRecord
from jepaflow.tasks.federation.placement import Placement
from jepaflow.tasks.federation.run import Run
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.tracking.card import Embedding, ModelCard, StoredModel
from jepaflow.tasks.tracking.registry import add_version, champion_version, crown, load_model
from jepaflow.tasks.tracking.results import Registration
from jepaflow.tasks.verification.candidate import Candidate, candidate_of
from jepaflow.tasks.verification.contest import Contest, contest
from jepaflow.tasks.verification.pool import Pool
from jepaflow.tasks.verification.site import SCRATCH_LAYOUT

LOAD_BACK_SAMPLES = 7


def register(folder: RunFolder, run: Run, last: RoundRecord, placement: Placement) -> Registration:
    name, ours = run.config.model_name, candidate_of(folder, run, last)
    samples = next(Pool.of([Samples(site.holdout) for site in run.data.sites], LOAD_BACK_SAMPLES).inputs())
    version = add_version(name, _as_stored(folder, run, last, ours), samples, folder.scratch)
    # Aliases have no compare-and-swap: without the lock, two runs could each beat the old champion, and the worse win.
    with locked(Workspace.current().lock("promotion")):
        while True:
            reigning = champion_version(name)
            if not run.config.registry.promote:
                result = Contest(won=False, reason="It passed the gate. registry.promote is off, so no alias moves.")
            elif reigning in (None, version):
                result = Contest(won=True, reason="It passed the gate, and no other model holds the alias.")
            else:
                result = _challenge(folder, run, ours, load_model(f"models:/{name}/{reigning}"), placement)
            if champion_version(name) == reigning:  # else another workspace, which the lock does not hold, moved it
                break
        if result.won:
            crown(name, version)
    return Registration(model_uri=f"models:/{name}/{version}", promoted=result.won, contest=result)


def _as_stored(folder: RunFolder, run: Run, last: RoundRecord, candidate: Candidate) -> StoredModel:
    objective = candidate.load().cpu()
    card = ModelCard(
        run_id=folder.id,
        objective=run.config.model.objective,
        encoder=run.config.model.encoder,
        pooling=objective.embedder().pooling,
        embeddings={
            name: Embedding(channels=embedder.channels, features=embedder.features)
            for name, embedder in objective.embedders().items()
        },
        spec=run.data.spec,
        holdout_rule=run.data.holdout_rule,
        weights_hash=last.weights_hash,
        journal_head=last.hash,
        config=run.config,
    )
    return StoredModel(card, objective)


def _challenge(folder: RunFolder, run: Run, ours: Candidate, champion: StoredModel, placement: Placement) -> Contest:
    card, scratch = champion.card, str(folder.scratch)
    weights = Store(scratch).put(champion.objective.weights(), SCRATCH_LAYOUT)
    theirs = Candidate(config=card.config, spec=card.spec, device=ours.device, store=scratch, weights=weights)
    cache = Workspace.current().cache
    return contest(ours, theirs, card.holdout_rule, run.data, cache, scratch, run.environment.threads, placement)
