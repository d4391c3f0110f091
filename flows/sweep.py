"""A sweep: train many configs with several seeds, and compare them."""

from prefect import flow
from prefect.states import Completed, Failed, State
from prefect.task_runners import ThreadPoolTaskRunner
from prefect.utilities.annotations import quote

from jepaflow.configs.loading import load_config
from jepaflow.configs.schema import Config
from jepaflow.configs.support.files import locked
from jepaflow.configs.support.workspace import Workspace
from jepaflow.flows.runtime.executors.registry import executor_for
from jepaflow.flows.runtime.prefect_ui import mlflow_link, show_summary
from jepaflow.flows.runtime.trials import MAX_AT_ONCE, held, results_of
from jepaflow.tasks.experiments.sweep.points import sweep_points, with_one_thread
from jepaflow.tasks.experiments.sweep.start import beginnings
from jepaflow.tasks.experiments.sweep.task import compare, plan_trials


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
        plan = plan_trials(base, quote(points), seeds, beginnings(workspace.cache))
        with held(plan, executor, fresh) as mirror:
            results = results_of(plan, executor, mirror)
            summary = compare(quote(plan), quote(results), mirror.run_id, quote(mirror.children))  # type: ignore[call-overload]
            mirror.close(summary)
    columns, rows = summary.table()
    show_summary(summary.verdict(), columns, rows, mlflow_link(summary.mlflow_run_id))
    ending = Completed if summary.status == "finished" else Failed
    return ending(name=summary.status.capitalize(), message=summary.verdict(), data=summary)
