"""One optimizer on one workload, from untrained to the end of its budget, with evaluation off the clock."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.experiments.algoperf.batch_size import with_batch_size
from jepaflow.tasks.experiments.algoperf.facade import LOGGED_PREFIX
from jepaflow.tasks.experiments.algoperf.spec import TrainingCompleteError
from jepaflow.tasks.experiments.workloads.workload import Workload, reaches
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

    @property
    def final(self) -> Evaluation:
        return self.evaluations[-1]

    @property
    def at_target(self) -> Evaluation | None:
        sound = (each for each in self.evaluations if each.finite)
        return next(
            (each for each in sound if reaches(each.metrics[self.score], self.target, self.higher_is_better)), None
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


def run_trial(
    config: Config,
    data: PreparedData,
    on_evaluation: Callable[[Evaluation], None] = lambda evaluation: None,
    heartbeat: Callable[[], None] = lambda: None,
) -> Trial:
    config, notes = with_batch_size(config)
    workload = Workload.of(config, data)
    if workload.splits.target is None:
        raise InputError("data.labels: a JEPA is scored by a probe, never by its loss, and the data has no labels.")
    count = min(config.workload.evaluations, workload.total_steps)
    stops = [workload.total_steps * part // count for part in range(count + 1)]
    found = []
    for evaluation in evaluations(workload, workload.training(), stops, heartbeat):
        on_evaluation(evaluation)
        found.append(evaluation)
    return Trial(
        status="finished" if found[-1].finite else "diverged",
        score=workload.score,
        higher_is_better=workload.higher_is_better,
        target=config.workload.target,
        evaluations=tuple(found),
        notes=notes,
    )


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
        metrics = workload.evaluate(training.objective) | ({} if math.isfinite(loss) else {"train/loss": loss})
        if taken:
            training.optimizer.evaluated(taken, metrics)
        evaluation = Evaluation(
            step=taken, seconds=spent.seconds, cpu_seconds=spent.cpu_seconds, metrics=metrics | logged
        )
        yield evaluation
        if ended or not evaluation.finite:
            return
