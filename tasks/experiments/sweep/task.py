"""A sweep's stages, as Prefect tasks."""

import time
from collections.abc import Mapping, Sequence

from prefect import task
from prefect.cache_policies import NO_CACHE

from jepaflow.configs.schema import Config
from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.experiments.sweep.plan import Plan, PlannedTrial, plan_sweep
from jepaflow.tasks.experiments.sweep.points import Point
from jepaflow.tasks.experiments.sweep.summary import SweepSummary, conclude
from jepaflow.tasks.experiments.trial import TrialResult, run_request
from jepaflow.tasks.run.executor import Executor, SiteFailure


@task(name="plan-sweep", cache_policy=NO_CACHE)
def plan_trials(base: Config, points: Sequence[Point], seeds: int) -> Plan:
    return plan_sweep(base, points, seeds, Workspace.current().path / "sweeps", Workspace.current().cache)


@task(name="trial", cache_policy=NO_CACHE)
def train_trial(plan: Plan, planned: PlannedTrial, executor: Executor) -> tuple[PlannedTrial, TrialResult]:
    """A worker that died, or a node that was lost, is worth `federation.retries` more tries."""
    for _ in range(planned.config.federation.retries + 1):
        started = time.time()
        try:
            reply = executor.call(f"{run_request.__module__}:run_request", plan.request(planned), TrialResult, None)
        except SiteFailure as failure:
            result = TrialResult(started=started, ended=time.time(), error=failure.evidence)
            if failure.reason == "error":
                break
        else:
            result = reply.model_copy(update={"started": started, "ended": time.time()})  # nodes' clocks differ
            planned.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(planned.path, result.model_dump_json())
            break
    return planned, result


@task(name="compare", cache_policy=NO_CACHE)
def compare(plan: Plan, results: Mapping[str, TrialResult], run_id: str, children: Mapping[str, str]) -> SweepSummary:
    return conclude(plan, results, run_id, children)
