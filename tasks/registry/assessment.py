"""A stored model measured on some data, as the pipeline measures a new one."""

import tempfile
from typing import Any

import torch

from jepaflow.configs.schema import Config
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.evaluate import Evaluation, evaluation_requests, merge_evaluation
from jepaflow.tasks.evaluation.probes import run_probes
from jepaflow.tasks.evaluation.seen import without_seen
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, evaluate_site
from jepaflow.tasks.registry.card import StoredModel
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
    recovered = trained.recoverability
    return {
        "weights_hash": card.weights_hash,
        "notes": [
            *data.notes,
            *(finding.evidence for finding in probing.findings),
            *(recovered.warnings if recovered else ()),
        ],
        "verification": plain(verification),
        "probes": plain(probing.probes),
        "heads": plain(probing.head_scores),
        "baselines": plain(probing.baselines),
        "spectral": plain(trained.spectral),
        "recoverability": plain(recovered.clean()) if recovered else {},
        "recoverability_by_timestep": plain(recovered),
        "trained": plain(trained.scalars()),
        "untrained": plain(untrained.scalars()),
    }
