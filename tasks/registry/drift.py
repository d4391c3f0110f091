"""Data drift: whether a run's new samples are unfamiliar to the champion."""

import contextlib

import numpy as np

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import listed
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.data.prepared import Selection
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.novelty import features_of, is_much, unfamiliar_at_sites
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.seen import NOTHING
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT
from jepaflow.tasks.faults.finding import Finding, Fix
from jepaflow.tasks.registry.card import StoredModel
from jepaflow.tasks.registry.champion import champion_version
from jepaflow.tasks.registry.versions import load_model
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.executor import Executor, TooFewAnswers
from jepaflow.tasks.run.preparation import prepare_run
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.verification.champion import with_filters

# A share is known to ±4 points from this many samples.
MAX_SAMPLES = 512
FIX = Fix(
    text="Look for a new device, protocol or class, or for files that do not belong. If they do belong, label some: "
    "the champion's answers on them cannot be trusted."
)


def drift_findings(folder: RunFolder, run: Run, executor: Executor) -> list[Finding]:
    """Nothing where the champion cannot read this data, which the comparison with it then reports."""
    name, config = run.config.model_name, run.config
    if (version := champion_version(name)) is None:
        return []
    champion = load_model(uri := f"models:/{name}/{version}")
    card, scratch, data = champion.card, str(folder.scratch), run.data
    if not champion.detector or card.spec.kind != data.spec.kind or card.run_id == folder.id:
        return []
    with contextlib.suppress(InputError, TooFewAnswers):
        signals = with_filters(config.data.signals, card.config.data.signals)
        if (card.spec.shape, card.spec.resize, signals) != (data.spec.shape, data.spec.resize, config.data.signals):
            as_needed = config.model_copy(update={"data": config.data.model_copy(update={"signals": signals})})
            data = prepare_run(as_needed, executor, spec=card.spec, rule=data.holdout_rule)
        weights = Store(scratch).put(champion.objective.weights(), SCRATCH_LAYOUT)
        model = Candidate(
            config=card.config, spec=card.spec, device=run.environment.device, store=scratch, weights=weights
        )
        if data.readable:  # a held-out sample may be old, though the champion was not trained on it
            odd, samples = unfamiliar_among([site.train for site in data.sites], champion, model)
            evidence = f"{len(odd):,} of {samples:,} new samples are unlike the data of the champion, {uri}"
            return [_finding(f"{evidence}: {listed(sorted({*odd.names()}))}.")] * is_much(len(odd), samples)
        counts = unfamiliar_at_sites(champion.detector, model, data, scratch, run.environment.threads, executor)
        return [
            _finding(
                f"{flagged:,} of {samples:,} held-out samples are unlike the data of the champion, {uri}.", site or None
            )
            for site, (flagged, samples) in counts.items()
            if is_much(flagged, samples)
        ]
    return []


def unfamiliar_among(parts: list[Selection], stored: StoredModel, model: Candidate) -> tuple[Pool, int]:
    """Of the samples that the model was not trained on: those that it flags, and how many were looked at."""
    pool = Pool.of([Samples(part) for part in parts])
    new = ~np.isin(pool.column(lambda samples: samples.ids), NOTHING if stored.seen is None else stored.seen)
    pool = pool.take(np.flatnonzero(new)[:MAX_SAMPLES])
    if not (len(pool) and stored.detector):
        return pool.take(NOTHING), 0
    return pool.take(np.flatnonzero(stored.detector.unfamiliar(features_of(model.load().embedder(), pool)))), len(pool)


def _finding(evidence: str, site: str | None = None) -> Finding:
    return Finding(cause="data_drift", severity="warning", site=site, evidence=evidence, fix=FIX)
