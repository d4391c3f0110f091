"""Holding a sweep while it is live, and taking its trials side by side."""

import collections
import contextlib
import queue
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from prefect.runtime import flow_run
from prefect.utilities.annotations import quote

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import locked
from jepaflow.configs.support.text import counted, printable
from jepaflow.tasks.experiments.sweep.plan import Plan
from jepaflow.tasks.experiments.sweep.points import with_one_thread
from jepaflow.tasks.experiments.sweep.results import TrialResult, kept_result
from jepaflow.tasks.experiments.sweep.task import train_trial
from jepaflow.tasks.experiments.sweep.tracking import SweepMirror
from jepaflow.tasks.run.environment import sites_at_once
from jepaflow.tasks.run.executor import Executor
from jepaflow.tasks.training.environment import current_environment

# A thread waits for each trial that is with Ray, which starts as many as it has room for.
MAX_AT_ONCE = 256


@contextlib.contextmanager
def held(plan: Plan, executor: Executor, fresh: bool) -> Iterator[SweepMirror]:
    """However the block ends, the trials stop and MLflow says so."""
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
            mirror.break_off(error)
            raise


def results_of(plan: Plan, executor: Executor, mirror: SweepMirror) -> dict[str, TrialResult]:
    """By the trials' keys. Those that any sweep of the workspace has finished are not taken again."""
    results = {planned.key: result for planned in plan.trials if (result := kept_result(planned))}
    waiting = collections.deque(planned for planned in plan.trials if planned.key not in results)
    seats, at_work = _at_once(plan), 0
    executor.limit(seats)
    kept = f", of which {len(results):,} are kept from before" * bool(results)
    print(f"{counted(len(plan.trials), 'trial')}{kept}, scored by {plan.score}.", file=sys.stderr)
    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    while waiting or at_work:
        while waiting and at_work < seats:
            planned, at_work = waiting.popleft(), at_work + 1
            named = train_trial.with_options(task_run_name=planned.name.replace("{", "{{").replace("}", "}}"))
            named.submit(quote(plan), quote(planned), executor).add_done_callback(ended.put)  # type: ignore[call-overload]
        mirror.keep_up(results)  # while the trials train
        (planned, result), at_work = ended.get().result(), at_work - 1
        results[planned.key] = result
        print(printable(f"{len(results)}/{len(plan.trials)} {planned.name}: {result}"), file=sys.stderr)
    mirror.send(results)
    return results


def _at_once(plan: Plan) -> int:
    if plan.base.federation.workers or plan.base.runner.kind == "ray":
        return min(MAX_AT_ONCE, plan.base.federation.workers or MAX_AT_ONCE)
    configs = (with_one_thread(point.config) for point in plan.points)
    return min(MAX_AT_ONCE, *(sites_at_once(current_environment(config, 1)) for config in configs))
