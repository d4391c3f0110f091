"""A finished sweep: its leaderboard by the last validation score, and the files in its folder."""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jepaflow.configs.loading import config_yaml
from jepaflow.configs.section import Value
from jepaflow.configs.support.files import replacing, strict_json, write_atomically
from jepaflow.configs.support.text import counted
from jepaflow.tasks.experiments.sweep.curves import curves_figure
from jepaflow.tasks.experiments.sweep.plan import Plan
from jepaflow.tasks.experiments.sweep.points import label, spelled, varied
from jepaflow.tasks.experiments.trial import Trial, TrialResult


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


class LeaderboardRow(Value):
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
    def all_finished(self) -> bool:
        return self.validation is not None and set(self.statuses) == {"finished"}


class TrialLine(Value):
    name: str
    point: int
    seed: int
    status: str
    mlflow_run_id: str | None
    weights_hash: str | None
    metrics: dict[str, float]
    error: str | None


class SweepSummary(Value):
    """`standings` is the leaderboard, best first. One failed trial fails the sweep; with no best, it has diverged."""

    format: int = 1
    status: Literal["finished", "diverged", "failed"]
    mlflow_run_id: str
    sweep_dir: str
    best_config: str | None
    curves: str
    score: str
    higher_is_better: bool
    target: float | None
    varied: tuple[str, ...]
    standings: tuple[LeaderboardRow, ...]
    trials: tuple[TrialLine, ...]
    notes: tuple[str, ...]

    @property
    def best(self) -> LeaderboardRow | None:
        return self.standings[0] if self.standings[0].all_finished else None

    def verdict(self) -> str:
        counts = collections.Counter(trial.status for trial in self.trials)
        trials = f"{counted(len(self.trials), 'trial')}: {', '.join(f'{n} {word}' for word, n in counts.items())}."
        if self.best is None:
            return f"{trials} No config finished with every seed."
        which = label({key: self.best.settings[key] for key in self.varied})
        test = f", and {self.best.test} on the test data" if self.best.test else ""
        return (
            f"{trials} {f'The best is {which}, with' if which else 'It has'} {self.score} {self.best.validation}{test}."
        )

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Only the best has its test score shown, in the verdict, so that nobody chooses by it."""
        has_target = any(row.steps_to_target is not None for row in self.standings)
        goal = "" if self.target is None else f" {self.target:g}"
        columns = [*self.varied, f"{self.score} {'↑' if self.higher_is_better else '↓'}", "training, s"]
        columns += [f"reached{goal}", "at step", "after, s"] * has_target
        rows = []
        for each in self.standings:
            unfinished = collections.Counter(status for status in each.statuses if status != "finished")
            score = [str(each.validation)] * bool(each.validation) + [f"{n} {word}" for word, n in unfinished.items()]
            to_target = [f"{each.reached}/{len(each.statuses)}", _shown(each.steps_to_target, ",.0f")]
            row = [*(spelled(each.settings[key]) for key in self.varied), ", ".join(score)]
            rows.append([*row, _shown(each.seconds), *[*to_target, _shown(each.seconds_to_target)] * has_target])
        return columns, rows


def leaderboard_row(point: int, settings: dict[str, Any], results: Sequence[TrialResult]) -> LeaderboardRow:
    trials = [result.trial for result in results if result.trial]
    finished = [trial for trial in trials if trial.status == "finished"]
    has_target = any(trial.target is not None for trial in trials)

    def median(name: str) -> float | None:
        times = [getattr(result.trial, name) if result.trial else math.inf for result in results]
        return statistics.median(times) if has_target else None

    return LeaderboardRow(
        point=point,
        settings=settings,
        statuses=tuple(result.status for result in results),
        validation=Spread.of([_last(trial, "validation") for trial in finished]),
        test=Spread.of([_last(trial, "test") for trial in finished]),
        seconds=statistics.fmean(trial.final.seconds for trial in finished) if finished else None,
        cpu_seconds=statistics.fmean(trial.final.cpu_seconds for trial in finished) if finished else None,
        reached=sum(math.isfinite(trial.steps_to_target) for trial in trials) if has_target else 0,
        steps_to_target=median("steps_to_target"),
        seconds_to_target=median("seconds_to_target"),
        cpu_seconds_to_target=median("cpu_seconds_to_target"),
    )


def ranked(leaderboard: Sequence[LeaderboardRow], higher_is_better: bool) -> list[LeaderboardRow]:
    """By validation alone; a point with an unfinished seed comes last. Of equals, the first to the target in steps."""

    def order(row: LeaderboardRow) -> tuple[bool, float, float]:
        score = row.validation.mean * (-1 if higher_is_better else 1) if row.validation else math.inf
        steps = row.steps_to_target
        return not row.all_finished, score, math.inf if steps is None else steps

    return sorted(leaderboard, key=order)


def _last(trial: Trial, split: str) -> float:
    return trial.final.metrics.get(trial.score.replace("validation", split, 1), math.nan)


def conclude(plan: Plan, results: Mapping[str, TrialResult], run_id: str, children: Mapping[str, str]) -> SweepSummary:
    """Writes summary.json, curves.png and best.yaml. `results` and MLflow's `children` are by the trials' keys."""
    by_point: dict[int, list[TrialResult]] = collections.defaultdict(list)
    for planned in plan.trials:
        by_point[planned.point].append(results[planned.key])
    unranked = [leaderboard_row(place, point.settings, by_point[place]) for place, point in enumerate(plan.points)]
    leaderboard, keys = ranked(unranked, plan.higher_is_better), varied(plan.points)
    targets = {point.config.workload.target for point in plan.points}
    best, curves = plan.folder / "best.yaml", plan.folder / "curves.png"
    failed = any(result.error for result in results.values())
    summary = SweepSummary(
        status="failed" if failed else "finished" if leaderboard[0].all_finished else "diverged",
        mlflow_run_id=run_id,
        sweep_dir=str(plan.folder),
        best_config=str(best) if leaderboard[0].all_finished else None,
        curves=str(curves),
        score=plan.score,
        higher_is_better=plan.higher_is_better,
        target=targets.pop() if len(targets) == 1 else None,
        varied=tuple(keys),
        standings=tuple(leaderboard),
        trials=tuple(
            TrialLine(
                name=planned.name,
                point=planned.point,
                seed=planned.config.seed,
                status=result.status,
                mlflow_run_id=children.get(planned.key),
                weights_hash=result.weights_hash,
                metrics=result.trial.final.metrics if result.trial else {},
                error=result.error,
            )
            for planned in plan.trials
            for result in [results[planned.key]]
        ),
        notes=tuple({note: 0 for result in results.values() if result.trial for note in result.trial.notes}),
    )

    lines = [
        (label({key: each.settings[key] for key in keys}), [one.trial for one in by_point[each.point] if one.trial])
        for each in leaderboard
    ]
    with replacing(curves) as file:
        curves_figure(lines, plan.score, summary.target).savefig(file, format="png", dpi=110)
    if summary.best:
        write_atomically(best, config_yaml(plan.points[summary.best.point].config))
    write_atomically(plan.folder / "summary.json", strict_json(summary.model_dump()))
    return summary


def _shown(value: Any, style: str = ",.1f") -> str:
    return "" if value is None else "∞" if math.isinf(value) else format(value, style)
