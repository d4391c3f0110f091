"""A finished sweep: its table, and the files in its folder."""

import collections
import math
from collections.abc import Mapping
from typing import Any, Literal

from jepaflow.configs.loading import config_yaml
from jepaflow.configs.section import Value
from jepaflow.configs.support.files import replacing, strict_json, write_atomically
from jepaflow.configs.support.text import counted
from jepaflow.tasks.experiments.sweep.curves import curves_figure
from jepaflow.tasks.experiments.sweep.plan import Plan
from jepaflow.tasks.experiments.sweep.points import label, spelled, varied
from jepaflow.tasks.experiments.sweep.results import TrialResult
from jepaflow.tasks.experiments.sweep.standings import Standing, ranked, standing_of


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
    """`standings` have the best first. With a `failed` trial the sweep has failed; with no best, it has diverged."""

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
    standings: tuple[Standing, ...]
    trials: tuple[TrialLine, ...]
    notes: tuple[str, ...]

    @property
    def best(self) -> Standing | None:
        return self.standings[0] if self.standings[0].sound else None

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
        aimed = any(standing.steps_to_target is not None for standing in self.standings)
        goal = "" if self.target is None else f" {self.target:g}"
        columns = [*self.varied, f"{self.score} {'↑' if self.higher_is_better else '↓'}", "training, s"]
        columns += [f"reached{goal}", "at step", "after, s"] * aimed
        rows = []
        for each in self.standings:
            lost = collections.Counter(status for status in each.statuses if status != "finished")
            score = [str(each.validation)] * bool(each.validation) + [f"{n} {word}" for word, n in lost.items()]
            race = [f"{each.reached}/{len(each.statuses)}", _shown(each.steps_to_target, ",.0f")]
            row = [*(spelled(each.settings[key]) for key in self.varied), ", ".join(score)]
            rows.append([*row, _shown(each.seconds), *[*race, _shown(each.seconds_to_target)] * aimed])
        return columns, rows


def conclude(plan: Plan, results: Mapping[str, TrialResult], run_id: str, children: Mapping[str, str]) -> SweepSummary:
    """Writes summary.json, curves.png and best.yaml. `results` and MLflow's `children` are by the trials' keys."""
    by_point: dict[int, list[TrialResult]] = collections.defaultdict(list)
    for planned in plan.trials:
        by_point[planned.point].append(results[planned.key])
    unranked = [standing_of(place, point.settings, by_point[place]) for place, point in enumerate(plan.points)]
    standings, keys = ranked(unranked, plan.higher_is_better), varied(plan.points)
    targets = {point.config.workload.target for point in plan.points}
    best, curves = plan.folder / "best.yaml", plan.folder / "curves.png"
    failed = any(result.error for result in results.values())
    summary = SweepSummary(
        status="failed" if failed else "finished" if standings[0].sound else "diverged",
        mlflow_run_id=run_id,
        sweep_dir=str(plan.folder),
        best_config=str(best) if standings[0].sound else None,
        curves=str(curves),
        score=plan.score,
        higher_is_better=plan.higher_is_better,
        target=targets.pop() if len(targets) == 1 else None,
        varied=tuple(keys),
        standings=tuple(standings),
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
        for each in standings
    ]
    with replacing(curves) as file:
        curves_figure(lines, plan.score, summary.target).savefig(file, format="png", dpi=110)
    if summary.best:
        write_atomically(best, config_yaml(plan.points[summary.best.point].config))
    write_atomically(plan.folder / "summary.json", strict_json(summary.model_dump()))
    return summary


def _shown(value: Any, style: str = ",.1f") -> str:
    return "" if value is None else "∞" if math.isinf(value) else format(value, style)
