"""A sweep's stages, as Prefect tasks."""

from collections.abc import Callable, Mapping, Sequence

from prefect import task
from prefect.cache_policies import NO_CACHE

from jepaflow.configs.schema import Config
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.experiments.sweep.plan import Beginning, Plan, PlannedTrial, plan_sweep
from jepaflow.tasks.experiments.sweep.points import Point
from jepaflow.tasks.experiments.sweep.results import TrialResult, new_result
from jepaflow.tasks.experiments.sweep.summary import SweepSummary, conclude
from jepaflow.tasks.run.executor import Executor


@task(name="plan-sweep", cache_policy=NO_CACHE)
def plan_trials(base: Config, points: Sequence[Point], seeds: int, begin: Callable[[Config], Beginning]) -> Plan:
    return plan_sweep(base, points, seeds, Workspace.current().path / "sweeps", begin)


@task(name="trial", cache_policy=NO_CACHE)
def train_trial(plan: Plan, planned: PlannedTrial, executor: Executor) -> tuple[PlannedTrial, TrialResult]:
    return planned, new_result(plan, planned, executor)


@task(name="compare", cache_policy=NO_CACHE)
def compare(plan: Plan, results: Mapping[str, TrialResult], run_id: str, children: Mapping[str, str]) -> SweepSummary:
    return conclude(plan, results, run_id, children)
