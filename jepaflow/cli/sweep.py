"""`jepaflow sweep`."""

import importlib
import shlex
from typing import TYPE_CHECKING

from jepaflow.cli.result import DONE, FAILED, FAILED_CHECKS, Repeated, Result
from jepaflow.configs.support.errors import InputError

if TYPE_CHECKING:
    from rich.console import Group

    from jepaflow.tasks.experiments.sweep.summary import SweepSummary

EXIT_CODES = {"finished": DONE, "diverged": FAILED_CHECKS, "failed": FAILED}
MAX_ROWS, MAX_NOTES = 40, 8


def sweep(
    config: str | None = None,
    /,
    *,
    workload: str | None = None,
    data: Repeated = (),
    set: Repeated = (),
    grid: Repeated = (),
    search_space: str | None = None,
    trials: int | None = None,
    seeds: int = 1,
    fresh: bool = False,
) -> Result:
    """Train over a grid or a search space, and compare. The same command resumes an interrupted sweep.

    Parameters
    ----------
    config
        A preset, a YAML file, or an earlier run.
    workload
        In place of a config: a workload of `jepaflow check`, which has a target and a budget.
    data
        The data: a folder or a file, with labels to score by. May be repeated.
    set
        KEY=VALUE for every trial, such as train.optimizer=my_submission.py. May be repeated.
    grid
        KEY=A,B: the values to try, such as train.lr=1e-3,3e-3. May be repeated.
    search_space
        An AlgoPerf tuning_search_space.json.
    trials
        How many of its points to try; by default 5, or all of a list.
    seeds
        Seeds for each config.
    fresh
        Take every trial again, even those whose results are kept.
    """
    from jepaflow.configs.loading import load_workload
    from jepaflow.flows.runtime.executors.registry import executor_for
    from jepaflow.flows.runtime.session import outcome, prefect_session
    from jepaflow.running import resolve_config
    from jepaflow.tasks.experiments.sweep.points import sweep_points, with_one_thread

    if config and workload:
        raise InputError(f"--workload: takes the place of a config. Give {config} or {workload}, not both.")
    base = resolve_config(load_workload(workload, ()) if workload else config, data, set)
    sweep_points(base, grid, search_space, trials, seeds)  # bad input is refused before any server starts
    with (
        executor_for(with_one_thread(base)),
        prefect_session(lambda: importlib.import_module("jepaflow.flows.sweep")),
    ):
        from jepaflow.flows.sweep import sweep as flow

        summary = outcome(flow(base, None, list(grid), search_space, trials, seeds, fresh, return_state=True))
    return Result(summary.model_dump(), _text(summary, base.workload.network is not None), EXIT_CODES[summary.status])


def _text(summary: "SweepSummary", classifier: bool) -> "Group":
    from rich.console import Group

    from jepaflow.cli.run import table
    from jepaflow.configs.support.text import printable

    columns, rows = summary.table()
    errors = {trial.error: f"{trial.name} failed: {trial.error}" for trial in summary.trials if trial.error}
    lines = [f"{len(rows) - MAX_ROWS:,} more rows are in {summary.sweep_dir}/summary.json"] * (len(rows) > MAX_ROWS)
    lines += [*[*errors.values(), *summary.notes][:MAX_NOTES], summary.verdict()]
    lines += [f"Curves: {summary.curves}", f"MLflow: run {summary.mlflow_run_id}; `jepaflow up` shows it"]
    if summary.best_config:
        lines.append(f"To run the best: jepaflow {'sweep' if classifier else 'run'} {shlex.quote(summary.best_config)}")
    return Group(table(columns, rows[:MAX_ROWS]), *map(printable, lines))
