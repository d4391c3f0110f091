"""Planning a run: its sites, steps and hardware."""

import math
import pkgutil
import time

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.names import resolve, suggestion
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.federation.aggregators.registry import AGGREGATORS
from jepaflow.tasks.federation.injection import SITE_FAULTS
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.training.device import unusable_gpu
from jepaflow.tasks.training.environment import current_environment
from jepaflow.tasks.training.injection.registry import TRAINING_FAULTS
from jepaflow.tasks.training.optimizers.base import OPTIMIZERS, SUBMISSION_PLANNER, is_submission


def plan_run(config: Config, data: PreparedData) -> Run:
    """Whatever is wrong with the config for this data is raised here, before anything is stored."""
    if config.workload.network:
        raise InputError("workload.network: a classifier is not verified or registered. Train it with jepaflow sweep.")
    federation = config.federation
    active = tuple(index for index, site in enumerate(data.sites) if site.train.count)
    if not active:
        raise InputError("data.source: no site has a sample to train on. Add data, or lower data.holdout.")
    drawn = federation.drawn(len(active))
    if drawn < federation.fewest_updates:
        raise InputError(
            f"federation.aggregator: {federation.aggregator} needs {federation.fewest_updates} sites a round, but only "
            f"{len(active)} have samples. Add data, or lower federation.tolerate."
        )
    resolve(federation.aggregator, AGGREGATORS, "federation.aggregator")
    faults = [*SITE_FAULTS, *TRAINING_FAULTS]
    for injection in config.inject:
        if injection.fault not in faults:
            raise InputError(f"inject: {injection.fault!r} is unknown. {suggestion(injection.fault, faults)}")

    samples = sum(site.train.count for site in data.sites)
    if is_submission(config.train.optimizer):
        config, notes = pkgutil.resolve_name(SUBMISSION_PLANNER)(config, data.spec, samples)
        data = data.model_copy(update={"notes": (*data.notes, *notes)})
    else:
        resolve(config.train.optimizer, OPTIMIZERS, "train.optimizer")
    if config.train.device == "auto" and config.runner.kind == "local" and (why := unusable_gpu()):
        data = data.model_copy(update={"notes": (*data.notes, f"Device: the CPU. {why}")})
    steps = config.train.epochs * samples / config.train.batch_size if config.train.epochs else config.train.steps
    objective = build_objective(config, data.spec)
    return Run(
        started=time.time(),
        config=config,
        data=data,
        environment=current_environment(config, drawn),
        active=active,
        local_steps=math.ceil(steps / (federation.rounds * drawn)),
        parameters=sum(parameter.numel() for parameter in objective.parameters() if parameter.requires_grad),
    )
