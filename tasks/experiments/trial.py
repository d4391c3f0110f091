"""The trial runner: a config trains to the end of its budget, alone or in rounds, and is evaluated off the clock."""

import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.retries import heartbeats
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.objectives.base import Objective
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.evaluation.frozen_features import prepare_frozen
from jepaflow.tasks.experiments.algoperf.facade import LOGGED_PREFIX
from jepaflow.tasks.experiments.algoperf.planning import with_batch_size
from jepaflow.tasks.experiments.algoperf.spec import TrainingCompleteError
from jepaflow.tasks.experiments.timeout import step_timeout
from jepaflow.tasks.experiments.workloads.workload import Workload, reaches
from jepaflow.tasks.federation.findings import SiteTraces
from jepaflow.tasks.federation.loop import TrainSites, is_last, run_rounds, train_in_turn
from jepaflow.tasks.federation.planning import plan_run
from jepaflow.tasks.federation.rounds import open_journal
from jepaflow.tasks.federation.site import train_site
from jepaflow.tasks.run.description import Run, StartingPoint, save_run
from jepaflow.tasks.run.executor import InProcess
from jepaflow.tasks.run.journal import RoundRecord
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.training.loop import Training, prepare_for_evaluation, train


class Evaluation(Value):
    """After `step` steps. The times are what these weights cost: those steps, and making them ready for use."""

    step: int
    seconds: float
    cpu_seconds: float
    metrics: dict[str, float]

    @property
    def finite(self) -> bool:
        return all(math.isfinite(value) for name, value in self.metrics.items() if not name.startswith(LOGGED_PREFIX))


class Trial(Value):
    """`score` names the metric that `target` is for. A target that was missed took infinitely long."""

    format: int = 1
    status: Literal["finished", "diverged"]
    score: str
    higher_is_better: bool
    target: float | None
    evaluations: tuple[Evaluation, ...]
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, workload: Workload, found: Iterable[Evaluation], notes: tuple[str, ...], *, diverged: bool) -> "Trial":
        return cls(
            status="diverged" if diverged else "finished",
            score=workload.score,
            higher_is_better=workload.higher_is_better,
            target=workload.config.workload.target,
            evaluations=tuple(found),
            notes=notes,
        )

    @property
    def final(self) -> Evaluation:
        return self.evaluations[-1]

    @property
    def at_target(self) -> Evaluation | None:
        finite = (each for each in self.evaluations if each.finite)
        return next(
            (each for each in finite if reaches(each.metrics[self.score], self.target, self.higher_is_better)), None
        )

    @property
    def steps_to_target(self) -> float:
        return self.at_target.step if self.at_target else math.inf

    @property
    def seconds_to_target(self) -> float:
        return self.at_target.seconds if self.at_target else math.inf

    @property
    def cpu_seconds_to_target(self) -> float:
        return self.at_target.cpu_seconds if self.at_target else math.inf


class TrialResult(Value):
    """Either the `trial`, which may have diverged, or the `error` that ended it. An error is never cached.

    Rounds also give the `weights_hash` that `jepaflow run` would.
    """

    format: int = 1
    started: float
    ended: float
    trial: Trial | None = None
    weights_hash: str | None = None
    error: str | None = None

    @property
    def status(self) -> Literal["finished", "diverged", "failed"]:
        return self.trial.status if self.trial else "failed"

    def __str__(self) -> str:
        if self.trial is None:
            return f"failed, {self.error}"
        return f"{self.trial.final.metrics[self.trial.score]:#.4g}" if self.status == "finished" else self.status


@dataclass
class _Clock:
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    def __enter__(self) -> "_Clock":
        self._began = time.perf_counter(), time.process_time()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds, self.cpu_seconds = self.now(), self.cpu_seconds + time.process_time() - self._began[1]

    def now(self) -> float:
        return self.seconds + time.perf_counter() - self._began[0]

    def evaluation(self, step: int, metrics: dict[str, float]) -> Evaluation:
        return Evaluation(step=step, seconds=self.seconds, cpu_seconds=self.cpu_seconds, metrics=metrics)


class TrialRequest(Value):
    """With `scratch`, a folder that it may fill and remove, the trial takes the pipeline's own rounds."""

    config: Config
    data: PreparedData
    scratch: str | None = None
    starting_point: StartingPoint | None = None


def run_trial(config: Config, data: PreparedData, heartbeat: Callable[[], None] = lambda: None) -> Trial:
    config, notes = with_batch_size(config)
    workload = Workload.of(config, data)
    if workload.splits.target is None:
        raise InputError("data.labels: a JEPA is scored by a probe, never by its loss, and the data has no labels.")
    count = min(config.workload.evaluations, workload.total_steps)
    stops = [workload.total_steps * part // count for part in range(count + 1)]
    found = list(evaluations(workload, workload.training(), stops, heartbeat))
    return Trial.of(workload, found, notes, diverged=not found[-1].finite)


def evaluations(
    workload: Workload, training: Training, stops: Iterable[int], heartbeat: Callable[[], None]
) -> Iterator[Evaluation]:
    """Train, and evaluate after so many steps. The last comes early if time runs out, or training diverges or ends."""
    clock, limit, taken = _Clock(), workload.config.workload.seconds or math.inf, 0
    logged: dict[str, float] = {}
    for stop in stops:
        loss, ended = 0.0, False
        try:
            with clock:
                for step in train(training, range(taken, stop)):
                    heartbeat()
                    taken, loss = step.number + 1, step.outcome.loss.item()
                    terms = step.outcome.terms.items()
                    logged |= {name: value.item() for name, value in terms if name.startswith(LOGGED_PREFIX)}
                    if ended := not math.isfinite(loss) or clock.now() >= limit:
                        break
        except TrainingCompleteError:
            ended = True
        with _Clock(clock.seconds, clock.cpu_seconds) as spent:
            if taken:
                prepare_for_evaluation(training, taken)
        with heartbeats(heartbeat):
            metrics = workload.evaluate(training.objective) | ({} if math.isfinite(loss) else {"train/loss": loss})
        if taken:
            training.optimizer.evaluated(taken, metrics)
        yield (evaluation := spent.evaluation(taken, metrics | logged))
        if ended or not evaluation.finite:
            return


def run_request(request: TrialRequest, heartbeat: Callable[[], None]) -> TrialResult:
    """A sweep's trial, in a worker."""
    started, weights_hash = time.time(), None
    with step_timeout(heartbeat, request.config.federation.deadline) as stepped:
        torch.set_num_threads(request.config.train.threads or 1)
        if request.scratch is None:
            trial = run_trial(request.config, request.data, stepped)
        else:
            try:
                trial, weights_hash = _run_federated(request, RunFolder(Path(request.scratch)), stepped)
            finally:
                shutil.rmtree(request.scratch, ignore_errors=True)
    return TrialResult(started=started, ended=time.time(), trial=trial, weights_hash=weights_hash)


def _run_federated(request: TrialRequest, folder: RunFolder, heartbeat: Callable[[], None]) -> tuple[Trial, str | None]:
    """The sites train one after another, so the clock shows the sum of their work, with screening and aggregation."""
    config, workload = request.config, Workload.of(request.config, request.data)
    run = plan_run(config, request.data).model_copy(update={"starting_point": request.starting_point})
    rounds, count, limit = config.federation.rounds, config.workload.evaluations, config.workload.seconds or math.inf
    due = {-(-rounds * index // count) for index in range(count + 1)}
    with heartbeats(heartbeat):  # caching a frozen model's features takes no steps
        records = rounds_of(folder, run, lambda requests: [train_site(each, heartbeat) for each in requests])
        record, clock, found = next(records), _Clock(), []
    while record.outcome != "stopped":
        if record.round in due or clock.seconds >= limit:
            loss = {"train/loss": record.metrics["loss"]} if "loss" in record.metrics else {}
            with heartbeats(heartbeat):
                metrics = workload.evaluate(objective_after(folder, run, record)) | loss
            found.append(clock.evaluation(record.round * run.sites_a_round * run.local_steps, metrics))
        if clock.seconds >= limit or is_last(run, record):
            break
        with clock:
            record = next(records)
    stopped = record.verdict if record.outcome == "stopped" else None
    notes = (f"Stopped in round {record.round}, {stopped.reason}: {stopped.evidence}",) if stopped else ()
    return Trial.of(workload, found, notes, diverged=bool(stopped)), record.weights_hash


def rounds_of(folder: RunFolder, run: Run, train_sites: TrainSites = train_in_turn) -> Iterator[RoundRecord]:
    """Starts the run in an empty folder, and yields each round as it closes, from round 0."""
    save_run(folder, run)
    prepare_frozen(folder, run, InProcess())
    open_journal(folder, run)
    return run_rounds(folder, SiteTraces(folder, [site.name for site in run.data.sites]), train_sites)


def objective_after(folder: RunFolder, run: Run, record: RoundRecord) -> Objective:
    objective = run.untrained()
    objective.load_state_dict(Store(str(folder.store)).get(record.result).tensors)
    return objective.eval()
