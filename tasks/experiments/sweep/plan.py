"""A sweep's trials, each named by everything that decides its result."""

import contextlib
import importlib.metadata
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jepaflow.configs.loading import load_config
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError, IntegrityError
from jepaflow.configs.support.names import resolve
from jepaflow.configs.support.text import listed
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.cleanup.skipping import fingerprint_code
from jepaflow.tasks.data.cache.hashing import name_of
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.experiments.sweep.points import NOT_SWEEPABLE, Point, label, needs_rounds, varied, with_one_thread
from jepaflow.tasks.experiments.trial import TrialRequest, TrialResult
from jepaflow.tasks.experiments.workloads.workload import Workload
from jepaflow.tasks.federation.planning import plan_run
from jepaflow.tasks.registry.initial_weights import initial_weights, resolve_init
from jepaflow.tasks.run.description import StartingPoint
from jepaflow.tasks.sharding.tensors import weights_hash
from jepaflow.tasks.training.optimizers.base import OPTIMIZERS, is_submission


@dataclass(frozen=True)
class WarmStart:
    """`save` puts the starting weights in a run's folder."""

    point: StartingPoint
    weights_hash: str
    save: Callable[[RunFolder], None]


@dataclass(frozen=True)
class TrialInputs:
    """`config` has what a warm start fixes."""

    config: Config
    data: PreparedData
    warm: WarmStart | None = None


@dataclass(frozen=True)
class PlannedTrial:
    """`point` is a place in the plan's points. `path` will hold the result, for any sweep that has this trial."""

    point: int
    name: str
    path: Path
    config: Config
    data: PreparedData
    warm: WarmStart | None

    @property
    def key(self) -> str:
        return self.path.stem


@dataclass(frozen=True)
class Plan:
    """The same request gives the same `folder`, which is how a sweep resumes."""

    base: Config
    points: Sequence[Point]
    trials: Sequence[PlannedTrial]
    federated: bool
    score: str
    higher_is_better: bool
    folder: Path

    @property
    def scratch(self) -> Path:
        return self.folder / "scratch"

    @property
    def mlflow_run(self) -> Path:
        return self.folder / "mlflow-run"

    def request(self, trial: PlannedTrial) -> TrialRequest:
        """Each has a folder of its own, since a node that was cut off may still be writing to the last."""
        folder, warm = RunFolder(self.scratch / uuid.uuid4().hex), trial.warm
        if warm:
            warm.save(folder)
        scratch = str(folder.path) if self.federated else None
        return TrialRequest(config=trial.config, data=trial.data, scratch=scratch, starting_point=warm and warm.point)


def plan_sweep(base: Config, points: Sequence[Point], seeds: int, home: Path, cache: Path) -> Plan:
    """Whatever is wrong with a config for its data is raised here, before any trial runs."""
    federated, keys, trials, scores = needs_rounds(points), varied(points), [], set()
    prepared: dict[str, PreparedData] = {}
    for place, point in enumerate(points):
        for seed in range(base.seed, base.seed + seeds):
            config = load_config(with_one_thread(point.config), {"seed": seed, "sharding.store": None})
            inputs = _inputs(config, cache, prepared)
            name = label({key: point.settings[key] for key in keys} | {"seed": seed})
            path = home / "trials" / f"{_key(inputs, federated)}.json"
            trials.append(PlannedTrial(place, name, path, inputs.config, inputs.data, inputs.warm))
        workload = _checked(inputs, federated)
        scores.add((workload.score, workload.higher_is_better))
    if len(scores) > 1:
        raise InputError(f"The configs are scored differently ({listed(sorted(dict(scores)))}). Sweep them apart.")
    folder = home / name_of(base.experiment, [(trial.name, trial.key) for trial in trials])[:12]
    return Plan(base, points, trials, federated, *scores.pop(), folder)


def _checked(inputs: TrialInputs, federated: bool) -> Workload:
    config, workload = inputs.config, Workload.of(inputs.config, inputs.data)
    if workload.splits.target is None:
        raise InputError("data.labels: a sweep ranks by a probe, never by a JEPA's loss. Label some of the data.")
    if federated and workload.supervised:
        raise InputError("workload.network: a classifier trains at one site, from scratch. Leave out the federation.")
    if federated:
        plan_run(config, inputs.data)
    else:
        workload.untrained(config.seed)
    if not is_submission(config.train.optimizer):
        resolve(config.train.optimizer, OPTIMIZERS, "train.optimizer")
    elif not Path(config.train.optimizer).is_file():
        raise InputError(f"train.optimizer: {config.train.optimizer} does not exist. Check the path.")
    return workload


def _key(inputs: TrialInputs, federated: bool) -> str:
    config, release = inputs.config, importlib.metadata.version("jepaflow")
    left_out: dict[str, Any] = {**dict.fromkeys(NOT_SWEEPABLE, True), "federation": {"workers", "deadline"}}
    settings = config.model_dump(mode="json", exclude=left_out)
    # A submission is told a classifier's name, to choose the batch size by.
    name = config.name if config.workload.network else None
    start = inputs.warm and inputs.warm.weights_hash
    return name_of(settings, name, inputs.data.fingerprint, start, fingerprint_code(config), federated, release)


def _inputs(config: Config, cache: Path, prepared: dict[str, PreparedData]) -> TrialInputs:
    """Trials that share their data find it in `prepared`."""
    init = resolve_init(config)
    split = f"{init.source} {init.config.model_dump_json(include={'seed', 'data', 'federation'})}"
    data = prepared[split] = prepared.get(split) or prepare_data(init.config, cache, spec=init.spec)
    if init.source is None:
        return TrialInputs(init.config, data)
    start, point = initial_weights(init, data), StartingPoint(source=init.source)

    def save(folder: RunFolder) -> None:  # made again, or every trial's weights would wait in memory
        point.save(folder, initial_weights(init, data).weights, None)

    return TrialInputs(init.config, start.data, WarmStart(point, weights_hash(start.weights), save))


def cached_result(planned: PlannedTrial) -> TrialResult | None:
    with contextlib.suppress(FileNotFoundError, IntegrityError):  # a damaged one is run again
        return TrialResult.read(planned.path)
    return None
