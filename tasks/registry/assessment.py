"""A stored model measured on some data, as the pipeline measures a new one."""

import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from jepaflow.configs.schema import Config
from jepaflow.configs.support.text import listed
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.evaluate import Evaluation, evaluation_requests, merge_evaluation
from jepaflow.tasks.evaluation.probes import run_probes
from jepaflow.tasks.evaluation.seen import without_seen
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, evaluate_site
from jepaflow.tasks.evaluation.stored_heads import StoredHeadScore, score_stored_heads
from jepaflow.tasks.registry.card import StoredModel
from jepaflow.tasks.registry.drift import unfamiliar_among
from jepaflow.tasks.run.summary import plain
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.training.device import choose_device
from jepaflow.tasks.verification.gate import verify


def assess(model: StoredModel, config: Config) -> dict[str, Any]:
    """The split is the model's own, and nothing that it is known to have trained on counts as held out."""
    card, weights = model.card, model.objective.weights()
    rule = card.holdout_rule.model_copy(update={"share": config.data.holdout})
    data = without_seen(prepare_data(config, Workspace.current().cache, spec=card.spec, rule=rule), model.seen)
    with tempfile.TemporaryDirectory() as scratch:
        candidate = Candidate(
            config=config,
            spec=card.spec,
            device=str(choose_device("auto")),
            store=scratch,
            weights=Store(scratch).put(weights, SCRATCH_LAYOUT),
        )

        def evaluate(which: Candidate, recover: bool) -> Evaluation:
            limit, threads = config.verification.max_samples, torch.get_num_threads()
            requests = evaluation_requests(which, data, limit, threads, scratch, recover=recover)
            sums = [evaluate_site(request, lambda: None) for request in requests]
            return merge_evaluation(which, data, sums, scratch, recover=recover)

        trained, untrained = evaluate(candidate, True), evaluate(candidate.untrained(), False)
        probing = run_probes(candidate, data)
        verification = verify(candidate.load(), candidate.untrained().load(), trained, untrained, probing.gain, ())
        excluded = model.seen if model.labelled is None else model.labelled
        stored = score_stored_heads(
            model.heads, candidate.load().embedder(), data, excluded, config.verification.max_samples
        )
        parts = [part for site in data.sites for part in (site.train, site.holdout)]
        odd, new = unfamiliar_among(parts, model, candidate)
    recovered = trained.recoverability
    return {
        "weights_hash": card.weights_hash,
        "notes": [
            *data.notes,
            *(finding.evidence for finding in probing.findings),
            *(recovered.warnings if recovered else ()),
            *_stored_head_notes(model, stored),
            *[f"Unfamiliar to the model: {len(odd):,} of {new:,} samples"] * bool(new),
        ],
        "verification": plain(verification),
        "probes": plain(probing.probes),
        "heads": plain(probing.head_scores),
        "registered_heads": plain(stored),
        "unfamiliar": len(odd) / new if new else None,
        "baselines": plain(probing.baselines),
        "spectral": plain(trained.spectral),
        "recoverability": plain(recovered.clean()) if recovered else {},
        "recoverability_by_timestep": plain(recovered),
        "trained": plain(trained.scalars()),
        "untrained": plain(untrained.scalars()),
    }


def _stored_head_notes(model: StoredModel, scores: Sequence[StoredHeadScore]) -> Iterator[str]:
    if model.heads and not scores:
        yield f"The registered head is not scored: no sample that is new to it has the label {listed(model.targets)}"
    if scores and model.labelled is None:
        yield "This model does not list the labels that its head was fitted on. If some are here, its score is too high"
    for score in (score for score in scores if score.unknown_classes):
        yield f"Unknown to the registered head of {score.target!r}, and so wrong: {listed(score.unknown_classes)}"
