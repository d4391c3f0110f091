"""Registering a model that passed the gate, and deciding whether it becomes the champion."""

import contextlib
from dataclasses import replace

import numpy as np
import torch

from jepaflow.configs.section import Value
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.candidate import Candidate, final_candidate
from jepaflow.tasks.evaluation.novelty import NoveltyDetector, fit_detector, is_much
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.probes import Probing
from jepaflow.tasks.evaluation.seen import seen_by
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT
from jepaflow.tasks.evaluation.stored_heads import fitted_on
from jepaflow.tasks.registry.card import ModelCard, Prediction, StoredModel
from jepaflow.tasks.registry.champion import champion_version, promotion_lock, set_champion
from jepaflow.tasks.registry.description import describe_version
from jepaflow.tasks.registry.drift import MAX_SAMPLES, unfamiliar_among
from jepaflow.tasks.registry.export import CHECKED_SAMPLES, made_up_samples
from jepaflow.tasks.registry.versions import add_version, find_version, load_model
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.executor import Executor
from jepaflow.tasks.run.journal import RoundRecord
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.tracking.client import ignoring, mlflow_client
from jepaflow.tasks.verification.champion import ChampionComparison, ComparedModel, compare_with_champion
from jepaflow.tasks.verification.new_labels import HeadRecord, Score

# A version's tags, for the comparison that will challenge it.
LABELS_TAG, FINGERPRINT_TAG, SCORE_PREFIX = "head_labels", "labels_fingerprint", "head_score."


class Registration(Value):
    model_uri: str
    promoted: bool
    comparison: ChampionComparison


def register(folder: RunFolder, run: Run, last: RoundRecord, executor: Executor, probing: Probing) -> Registration:
    name, candidate = run.config.model_name, final_candidate(folder, run, last)
    stored = _as_stored(folder, run, last, as_served(candidate, probing), probing, executor)
    refits = stored.card.started_from if run.is_fit else None
    version, record = add_version(name, stored, _samples(run), folder.scratch, refits), _record(run.data, probing)
    tags = {LABELS_TAG: record.labels, FINGERPRINT_TAG: record.fingerprint}
    tags |= {"finetuned": True} if stored.card.config.verification.finetuned else {}
    tags |= {SCORE_PREFIX + key: value for key, value in vars(record.score).items()} if record.score else {}
    for key, value in tags.items():
        mlflow_client().set_model_version_tag(name, str(version), key, str(value))
    uri = f"models:/{name}/{version}"
    mlflow_client().update_model_version(name, str(version), describe_version(uri, stored.card, probing.head_scores))
    if not run.config.registry.promote:
        result = ChampionComparison(won=False, reason="It passed the gate. registry.promote is off, so no alias moves.")
    else:
        ours = replace(_compared(stored, candidate, record), scores=probing.head_scores)
        result = _seek_alias(folder, run, version, ours, probing.beaten, executor)
    return Registration(model_uri=uri, promoted=result.won, comparison=result)


def _seek_alias(
    folder: RunFolder, run: Run, version: int, ours: ComparedModel, beaten: str | None, executor: Executor
) -> ChampionComparison:
    name = run.config.model_name
    with promotion_lock():
        while True:
            current = champion_version(name)
            # A baseline that beats the champion's own encoder is no reason to keep its old head.
            if beaten and not (current and _tags(name, current).get("weights_hash") == ours.weights_hash):
                reason = (
                    f"It passed the gate, but does not become the champion. {beaten} `jepaflow promote` overrules that."
                )
                return ChampionComparison(won=False, reason=reason)
            if current is None or current == version:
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
    champion, scratch = load_model(uri), str(folder.scratch)
    weights = Store(scratch).put(champion.objective.weights(), SCRATCH_LAYOUT)
    card, device = champion.card, ours.model.device
    candidate = Candidate(config=card.config, spec=card.spec, device=device, store=scratch, weights=weights)
    theirs = _compared(champion, candidate, head_record(uri, card, run.data))
    result = compare_with_champion(ours, theirs, run.data, scratch, run.environment.threads, executor)
    return result.model_copy(update={"against": uri})


def _compared(stored: StoredModel, candidate: Candidate, record: HeadRecord) -> ComparedModel:
    return ComparedModel(
        candidate, stored.card.holdout_rule, stored.seen, stored.card.weights_hash, stored.heads, record
    )


def _record(data: PreparedData, probing: Probing) -> HeadRecord:
    if not probing.heads:
        return HeadRecord(fingerprint=data.labels_fingerprint)
    first, predicts = probing.head_scores[0], {head.target: head.classes for head in probing.heads}
    labels = next(target.labelled for target in data.targets if target.name == first.target)
    return HeadRecord(predicts, labels, data.labels_fingerprint, Score(first.metric, first.value, *first.interval))


def head_record(uri: str, card: ModelCard, data: PreparedData) -> HeadRecord:
    """From a version's tags. One of release 0.1.0 has none, but its run tells whether it had this very `data`."""
    tags, predicts = _tags(*find_version(uri)), {each.target: each.classes for each in card.predictions}
    fingerprint, labels, score = tags.get(FINGERPRINT_TAG, ""), tags.get(LABELS_TAG, ""), None
    with ignoring("RESOURCE_DOES_NOT_EXIST"):
        if (
            not fingerprint
            and mlflow_client().get_run(card.run_id).data.params.get("data_fingerprint") == data.fingerprint
        ):
            fingerprint = data.labels_fingerprint
    with contextlib.suppress(KeyError, ValueError):
        score = Score(
            tags[f"{SCORE_PREFIX}metric"], *(float(tags[SCORE_PREFIX + key]) for key in ("value", "low", "high"))
        )
    return HeadRecord(predicts, int(labels) if labels.isdecimal() else 0, fingerprint, score)


def _tags(name: str, version: int) -> dict[str, str]:
    return mlflow_client().get_model_version(name, str(version)).tags


def as_served(candidate: Candidate, probing: Probing) -> Candidate:
    choices = candidate.embedding_choices()
    return choices[probing.heads[0].features if probing.heads else next(iter(choices))] if choices else candidate


def _samples(run: Run) -> torch.Tensor:
    if not run.data.readable:
        return made_up_samples(run.data.spec)
    return next(Pool.of([Samples(site.holdout) for site in run.data.sites], CHECKED_SAMPLES).inputs())


def _as_stored(
    folder: RunFolder, run: Run, last: RoundRecord, candidate: Candidate, probing: Probing, executor: Executor
) -> StoredModel:
    objective = candidate.load().cpu()
    card = ModelCard.of(
        objective,
        candidate.config,
        run_id=folder.id,
        predictions=tuple(map(Prediction.of, probing.heads, probing.head_scores)),
        spec=run.data.spec,
        holdout_rule=run.data.holdout_rule,
        started_from=run.starting_point.source if run.starting_point else None,
        weights_hash=Store(candidate.store).manifest(str(candidate.weights)).weights_hash,
        journal_head=last.hash,
    )
    labelled = fitted_on(run.data, candidate.config.verification) if probing.heads else None
    seen = seen_by(folder, run)
    if seen is not None and labelled is not None and candidate.config.verification.finetuned:
        seen = seen if run.is_fit else np.union1d(seen, labelled)  # a second folder's samples, which only labels reach
        labelled = np.union1d(seen, labelled)  # any of those may have been fine-tuned on, here or in an ancestor
    detector = _inherited_detector(run, candidate) or fit_detector(
        candidate, run.data, str(folder.scratch), run.environment.threads, executor
    )
    return StoredModel(card, objective, probing.heads, seen, labelled, detector)


def _inherited_detector(run: Run, candidate: Candidate) -> NoveltyDetector | None:
    """A fit may be given only the few labelled samples. If they are familiar, the encoder's detector knows more."""
    parts = [part for site in run.data.sites for part in (site.train, site.holdout)]
    if not (run.is_fit and run.starting_point and run.data.readable) or sum(p.count for p in parts) > MAX_SAMPLES:
        return None
    parent = load_model(run.starting_point.source)
    odd, samples = unfamiliar_among(parts, replace(parent, seen=None), candidate)
    return None if is_much(len(odd), samples) else parent.detector
