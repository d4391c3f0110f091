"""Registering a model that passed the gate, and deciding whether it becomes the champion."""

import torch

from jepaflow.configs.section import Value
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.candidate import Candidate, candidate_of
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.probes import Probing
from jepaflow.tasks.evaluation.seen import seen_by
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT
from jepaflow.tasks.registry.card import ModelCard, Prediction, StoredModel
from jepaflow.tasks.registry.champion import champion_version, promotion_lock, set_champion
from jepaflow.tasks.registry.export import CHECKED_SAMPLES, made_up_samples
from jepaflow.tasks.registry.versions import add_version, load_model
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.executor import Executor
from jepaflow.tasks.run.journal import RoundRecord
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.tracking.client import mlflow_client
from jepaflow.tasks.verification.champion import ChampionComparison, ComparedModel, compare_with_champion

# A version's tag: how many labels its first head was fitted on.
LABELS_TAG = "head_labels"


class Registration(Value):
    model_uri: str
    promoted: bool
    comparison: ChampionComparison


def register(folder: RunFolder, run: Run, last: RoundRecord, executor: Executor, probing: Probing) -> Registration:
    name, candidate = run.config.model_name, candidate_of(folder, run, last)
    stored = _as_stored(folder, run, last, _as_served(candidate, probing), probing.heads)
    version = add_version(name, stored, _samples(run), folder.scratch)
    labels = probing.head_scores[0].labels if probing.heads else 0
    mlflow_client().set_model_version_tag(name, str(version), LABELS_TAG, str(labels))
    if not run.config.registry.promote:
        result = ChampionComparison(won=False, reason="It passed the gate. registry.promote is off, so no alias moves.")
    elif probing.beaten:
        reason = (
            f"It passed the gate, but does not become the champion. {probing.beaten} `jepaflow promote` overrules that."
        )
        result = ChampionComparison(won=False, reason=reason)
    else:
        result = _seek_alias(folder, run, version, _compared(stored, candidate, labels), executor)
    return Registration(model_uri=f"models:/{name}/{version}", promoted=result.won, comparison=result)


def _seek_alias(
    folder: RunFolder, run: Run, version: int, ours: ComparedModel, executor: Executor
) -> ChampionComparison:
    name = run.config.model_name
    with promotion_lock():
        while True:
            current = champion_version(name)
            if current in (None, version):
                result = ChampionComparison(won=True, reason="It passed the gate, and no other model holds the alias.")
            else:
                result = _compare(folder, run, ours, current, executor)
            if champion_version(name) == current:  # else another workspace, which the lock does not hold, moved it
                break
        if result.won:
            set_champion(name, version, "run", folder.id, result.reason)
    return result


def _compare(folder: RunFolder, run: Run, ours: ComparedModel, version: int, executor: Executor) -> ChampionComparison:
    uri = f"models:/{run.config.model_name}/{version}"
    labels = mlflow_client().get_model_version(run.config.model_name, str(version)).tags.get(LABELS_TAG, "")
    champion, scratch = load_model(uri), str(folder.scratch)
    weights = Store(scratch).put(champion.objective.weights(), SCRATCH_LAYOUT)
    card, device = champion.card, ours.model.device
    theirs = Candidate(config=card.config, spec=card.spec, device=device, store=scratch, weights=weights)
    result = compare_with_champion(
        ours,
        _compared(champion, theirs, int(labels) if labels.isdecimal() else 0),
        run.data,
        scratch,
        run.environment.threads,
        executor,
    )
    return result.model_copy(update={"against": uri})


def _compared(stored: StoredModel, candidate: Candidate, labels: int) -> ComparedModel:
    return ComparedModel(candidate, stored.card.holdout_rule, stored.seen, stored.heads, labels)


def _as_served(candidate: Candidate, probing: Probing) -> Candidate:
    choices = candidate.embedding_choices()
    return choices[probing.heads[0].features if probing.heads else next(iter(choices))] if choices else candidate


def _samples(run: Run) -> torch.Tensor:
    if not run.data.readable:
        return made_up_samples(run.data.spec)
    return next(Pool.of([Samples(site.holdout) for site in run.data.sites], CHECKED_SAMPLES).inputs())


def _as_stored(
    folder: RunFolder, run: Run, last: RoundRecord, candidate: Candidate, heads: tuple[Head, ...]
) -> StoredModel:
    objective = candidate.load().cpu()
    card = ModelCard.of(
        objective,
        candidate.config,
        run_id=folder.id,
        predictions=tuple(Prediction(target=head.target, classes=head.classes) for head in heads),
        spec=run.data.spec,
        holdout_rule=run.data.holdout_rule,
        started_from=run.starting_point.source if run.starting_point else None,
        weights_hash=last.weights_hash,
        journal_head=last.hash,
    )
    return StoredModel(card, objective, heads, seen_by(folder, run))
