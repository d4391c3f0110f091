"""The encoder that a site would have without the others: the same recipe, on its own samples."""

import torch

from jepaflow.configs.support.retries import busy
from jepaflow.models.objectives.adapt import Adapt
from jepaflow.models.objectives.registry import build_objective
from jepaflow.models.seeding import seed_for
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT
from jepaflow.tasks.evaluation.site_scores import DeliveryRequest
from jepaflow.tasks.run.jobs import Heartbeat
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.training.assembly import Seeds, assemble
from jepaflow.tasks.training.device import device_here
from jepaflow.tasks.training.loop import prepare_for_evaluation, train


def trained_alone(request: DeliveryRequest, heartbeat: Heartbeat) -> Candidate | None:
    """None unless the run asks for it. An adapted model leaves the frozen blocks as they are, so that it is cheap."""
    shared, samples, steps = request.candidate, Samples(request.site.train), request.announcement.alone_steps
    if not steps or len(samples) < 2:
        return None
    adapt = shared.config.adapt.model_copy(update={"embedding": "auto", "blocks": 0})
    config = shared.config.model_copy(update={"adapt": adapt})
    torch.manual_seed(seed_for(config.seed, "alone"))
    objective = build_objective(config, shared.spec).to(device_here(shared.device))
    if isinstance(objective, Adapt):
        with busy():
            for _ in range(objective.encoder.adapter.PASSES):
                objective.encoder.adapter.fit(*objective.closed_form_sums(samples))
                objective.to(device_here(shared.device))
    seeds = Seeds(*(seed_for(config.seed, "alone", use) for use in ("order", "views", "submission")))
    training = assemble(config, objective, shared.spec, samples, steps, seeds, heartbeat=heartbeat)
    for _ in train(training, range(steps)):
        pass
    prepare_for_evaluation(training, steps)
    weights = Store(request.scratch).put(objective.weights(), SCRATCH_LAYOUT)
    return shared.model_copy(update={"config": config, "store": request.scratch, "weights": weights})
