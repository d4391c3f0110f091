"""What is fixed when a run starts, and stays so through every resume."""

import functools
import math
import time

from jepaflow.configs.errors import InputError
from jepaflow.configs.files import write_atomically
from jepaflow.configs.loading import config_yaml
from jepaflow.configs.names import resolve, suggestion
from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.workspace import RunFolder
from jepaflow.models.objectives.base import Objective
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.federation.aggregators.registry import AGGREGATORS
from jepaflow.tasks.federation.rehearsal import SITE_FAULTS
from jepaflow.tasks.federation.starting_point import StartingPoint
from jepaflow.tasks.submissions.adapter import is_submission
from jepaflow.tasks.submissions.planning import plan_submission
from jepaflow.tasks.training.environment import Environment, current_environment, sites_at_once
from jepaflow.tasks.training.optimizers import OPTIMIZERS
from jepaflow.tasks.training.order import SampleOrder
from jepaflow.tasks.training.rehearsal import TRAINING_FAULTS


class Run(Value):
    """`active` are the sites that have training samples; `local_steps` is what each takes in a round."""

    format: int = 1
    started: float
    config: Config
    data: PreparedData
    environment: Environment
    active: tuple[int, ...]
    local_steps: int
    parameters: int
    starting_point: StartingPoint | None = None

    @property
    def sites_a_round(self) -> int:
        return self.config.federation.drawn(len(self.active))

    @property
    def workers(self) -> int:
        return min(self.sites_a_round, self.config.federation.workers or sites_at_once(self.environment))

    def samples_a_round(self, site: int) -> int:
        order = SampleOrder(self.data.sites[site].train.count, self.config.train.batch_size, seed=0)
        return self.local_steps * order.batch_size

    def untrained(self) -> Objective:
        return build_objective(self.config, self.data.spec)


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
    if is_submission(config):
        config, notes = plan_submission(config, data.spec, samples)
        data = data.model_copy(update={"notes": (*data.notes, *notes)})
    else:
        resolve(config.train.optimizer, OPTIMIZERS, "train.optimizer")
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


def save_run(folder: RunFolder, run: Run) -> None:
    folder.path.mkdir(parents=True, exist_ok=True)
    write_atomically(folder.config, config_yaml(run.config))
    write_atomically(folder.start, run.model_dump_json(indent=1))


@functools.lru_cache(maxsize=4)
def load_run(folder: RunFolder) -> Run:
    return Run.read(folder.start)
