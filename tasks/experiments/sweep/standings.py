"""A sweep's points, ranked by their last validation score. Test scores decide nothing."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, Literal

from jepaflow.configs.section import Value
from jepaflow.tasks.experiments.sweep.results import TrialResult
from jepaflow.tasks.experiments.workloads.trial import Trial


class Spread(Value):
    """Over seeds. `deviation` is the sample standard deviation, which one seed does not have."""

    mean: float
    deviation: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread | None":
        if not values or not all(map(math.isfinite, values)):
            return None
        return cls(mean=statistics.fmean(values), deviation=statistics.stdev(values) if len(values) > 1 else None)

    def __str__(self) -> str:
        return f"{self.mean:#.4g}" + ("" if self.deviation is None else f" ± {self.deviation:.2g}")


class Standing(Value):
    """One point over its seeds. Scores and training times are of the seeds that finished.

    Times to the target are medians over all seeds, with infinity for each that never reached it; None without a target.
    """

    point: int
    settings: dict[str, Any]
    statuses: tuple[Literal["finished", "diverged", "failed"], ...]
    validation: Spread | None
    test: Spread | None
    seconds: float | None
    cpu_seconds: float | None
    reached: int
    steps_to_target: float | None
    seconds_to_target: float | None
    cpu_seconds_to_target: float | None

    @property
    def sound(self) -> bool:
        return self.validation is not None and set(self.statuses) == {"finished"}


def standing_of(point: int, settings: dict[str, Any], results: Sequence[TrialResult]) -> Standing:
    trials = [result.trial for result in results if result.trial]
    finished = [trial for trial in trials if trial.status == "finished"]
    aimed = any(trial.target is not None for trial in trials)

    def median(name: str) -> float | None:
        times = [getattr(result.trial, name) if result.trial else math.inf for result in results]
        return statistics.median(times) if aimed else None

    return Standing(
        point=point,
        settings=settings,
        statuses=tuple(result.status for result in results),
        validation=Spread.of([_last(trial, "validation") for trial in finished]),
        test=Spread.of([_last(trial, "test") for trial in finished]),
        seconds=statistics.fmean(trial.final.seconds for trial in finished) if finished else None,
        cpu_seconds=statistics.fmean(trial.final.cpu_seconds for trial in finished) if finished else None,
        reached=sum(math.isfinite(trial.steps_to_target) for trial in trials) if aimed else 0,
        steps_to_target=median("steps_to_target"),
        seconds_to_target=median("seconds_to_target"),
        cpu_seconds_to_target=median("cpu_seconds_to_target"),
    )


def ranked(standings: Sequence[Standing], higher_is_better: bool) -> list[Standing]:
    """A point that lost a seed comes after every one that did not. Of equals, the first to the target in steps."""

    def order(standing: Standing) -> tuple[bool, float, float]:
        score = standing.validation.mean * (-1 if higher_is_better else 1) if standing.validation else math.inf
        steps = standing.steps_to_target
        return not standing.sound, score, math.inf if steps is None else steps

    return sorted(standings, key=order)


def _last(trial: Trial, split: str) -> float:
    return trial.final.metrics.get(trial.score.replace("validation", split, 1), math.nan)
