"""A sweep: train many configs with several seeds, and compare them."""

import collections
import contextlib
import queue
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from prefect import flow
from prefect.runtime import flow_run
from prefect.states import Completed, Failed, State
from prefect.task_runners import ThreadPoolTaskRunner
from prefect.utilities.annotations import quote

from jepaflow.configs.loading import load_config
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import locked
from jepaflow.configs.support.text import counted, printable
from jepaflow.configs.support.workspace import Workspace
from jepaflow.flows.runtime.executors.registry import executor_for
from jepaflow.flows.runtime.prefect_ui import mlflow_link, show_summary
from jepaflow.tasks.experiments.sweep.plan import Plan, cached_result
from jepaflow.tasks.experiments.sweep.points import sweep_points, with_one_thread
from jepaflow.tasks.experiments.sweep.task import compare, plan_trials, train_trial
from jepaflow.tasks.experiments.sweep.tracking import SweepMirror
from jepaflow.tasks.experiments.trial import TrialResult
from jepaflow.tasks.run.environment import sites_at_once
from jepaflow.tasks.run.executor import Executor
from jepaflow.tasks.training.environment import current_environment

# A thread waits for each trial that is with Ray, which starts as many as it has room for.
MAX_AT_ONCE = 256


@flow(name="sweep", task_runner=ThreadPoolTaskRunner(MAX_AT_ONCE))
def sweep(
    config: str | Config = "digits",
    set: list[str] | None = None,
    grid: list[str] | None = None,
    search_space: str | None = None,
    trials: int | None = None,
    seeds: int = 1,
    fresh: bool = False,
) -> State:
    """Train over a grid or a search space, and compare. The same parameters resume an interrupted sweep.

    Args:
        config: A preset, a workload or a YAML file.
        set: KEY=VALUE for every trial, such as train.steps=500.
        grid: KEY=A,B: the values to try, such as train.lr=1e-3,3e-3.
        search_space: An AlgoPerf tuning_search_space.json.
        trials: How many of its points to try; by default 5, or all of a list.
        seeds: Seeds for each config.
        fresh: Take every trial again, even those whose results are kept.
    """
    base, workspace = load_config(config, set or ()), Workspace.current()
    points = sweep_points(base, grid or (), search_space, trials, seeds)
    # No run's folder tells gc what data the trials need.
    with locked(workspace.lock("cache"), shared=True), executor_for(with_one_thread(base)) as executor:
        plan = plan_trials(base, quote(points), seeds)
        with _tracked(plan, executor, fresh) as mirror:
            results = _run_trials(plan, executor, mirror)
            summary = compare(quote(plan), quote(results), mirror.run_id, quote(mirror.children))  # type: ignore[call-overload]
            mirror.close(summary)
    columns, rows = summary.table()
    show_summary(summary.verdict(), columns, rows, mlflow_link(summary.mlflow_run_id))
    ending = Completed if summary.status == "finished" else Failed
    return ending(name=summary.status.capitalize(), message=summary.verdict(), data=summary)


@contextlib.contextmanager
def _tracked(plan: Plan, executor: Executor, fresh: bool) -> Iterator[SweepMirror]:
    """Locks the sweep's folder. However the block ends, the trials stop and MLflow says so."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(plan.folder / "lock", wait=False))
        except BlockingIOError:
            raise InputError(f"This sweep is running already, in {plan.folder}. Wait for it, or stop it.") from None
        stack.callback(shutil.rmtree, plan.scratch, ignore_errors=True)
        for path in (plan.mlflow_run, *(planned.path for planned in plan.trials)) if fresh else ():
            path.unlink(missing_ok=True)
        mirror = SweepMirror(plan, {"prefect.flow_run_id": flow_run.id})
        try:
            yield mirror
        except BaseException as error:
            executor.close()
            print("The finished trials are kept: the same command goes on from here.", file=sys.stderr)
            mirror.abort(error)
            raise


def _run_trials(plan: Plan, executor: Executor, mirror: SweepMirror) -> dict[str, TrialResult]:
    """By the trials' keys. Those that any sweep of the workspace has finished are not run again."""
    results = {planned.key: result for planned in plan.trials if (result := cached_result(planned))}
    waiting = collections.deque(planned for planned in plan.trials if planned.key not in results)
    workers, running = _at_once(plan), 0
    executor.limit(workers)
    kept = f", of which {len(results):,} are kept from before" * bool(results)
    print(f"{counted(len(plan.trials), 'trial')}{kept}, scored by {plan.score}.", file=sys.stderr)
    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    while waiting or running:
        while waiting and running < workers:
            planned, running = waiting.popleft(), running + 1
            named = train_trial.with_options(task_run_name=planned.name.replace("{", "{{").replace("}", "}}"))
            named.submit(quote(plan), quote(planned), executor).add_done_callback(ended.put)  # type: ignore[call-overload]
        mirror.try_send(results)  # while the trials train
        (planned, result), running = ended.get().result(), running - 1
        results[planned.key] = result
        print(printable(f"{len(results)}/{len(plan.trials)} {planned.name}: {result}"), file=sys.stderr)
    mirror.send(results)
    return results


def _at_once(plan: Plan) -> int:
    if plan.base.federation.workers or plan.base.runner.kind == "ray":
        return min(MAX_AT_ONCE, plan.base.federation.workers or MAX_AT_ONCE)
    configs = (with_one_thread(point.config) for point in plan.points)
    return min(MAX_AT_ONCE, *(sites_at_once(current_environment(config, 1)) for config in configs))
