"""`jepaflow check`: whether optimizers run on workloads."""

import importlib
import sys
from typing import TYPE_CHECKING

from jepaflow.cli.result import DONE, FAILED_CHECKS, Repeated, Result

if TYPE_CHECKING:
    from rich.console import Group

    from jepaflow.tasks.experiments.check.matrix import Matrix


def check(
    *,
    submission: Repeated = (),
    workload: Repeated = (),
    all: bool = False,
    search_space: str | None = None,
    steps: int = 1,
    data: Repeated = (),
    batch_size: int | None = None,
    identical: bool = False,
    set: Repeated = (),
) -> Result:
    """Try optimizers on workloads for a step or so. A pair passes if its weights move, finitely and repeatably.

    Parameters
    ----------
    submission
        An AlgoPerf submission's .py file, a folder of them, or a built-in optimizer's name. May be repeated.
    workload
        A workload's name or file; by default `lejepa`. May be repeated.
    all
        Every built-in workload; and without --submission, every built-in optimizer.
    search_space
        A tuning_search_space.json, whose first point is used; by default the one beside a submission.
    steps
        Training steps, each with an evaluation; by default 1.
    data
        Real data, in place of noise. May be repeated.
    batch_size
        In place of the submission's or the workload's.
    identical
        Also compare the compiled, bfloat16, two-rank and exported paths with the plain one.
    set
        A change to each workload's config, as KEY=VALUE. May be repeated.
    """
    given = dict(locals())
    from jepaflow.configs.schema import Config
    from jepaflow.flows.runtime.executors.registry import executor_for
    from jepaflow.flows.runtime.session import outcome, prefect_session
    from jepaflow.tasks.experiments.check.plan import Options, plan

    options = Options.model_validate(given)
    count = len(plan(options))
    print(
        f"Checking {count} {'pair' if count == 1 else 'pairs'} on {'the data' if data else 'noise'}.", file=sys.stderr
    )
    with executor_for(Config()), prefect_session(lambda: importlib.import_module("jepaflow.flows.check")):
        from jepaflow.flows.check import check as flow

        matrix: Matrix = outcome(flow(**options.model_dump(mode="json"), return_state=True))
    found = {"passed": matrix.passed, "counts": matrix.counts, **matrix.model_dump()}
    return Result(found, _text(matrix), DONE if matrix.passed else FAILED_CHECKS)


def _text(matrix: "Matrix") -> "Group":
    from rich.console import Group

    from jepaflow.cli.run import table

    return Group(
        *(table(columns, rows) for columns, rows in (matrix.table(), matrix.comparisons()) if rows),
        *(f"{note}." for note in matrix.notes()),
        *matrix.reasons(),
        f"{matrix.headline} MLflow run {matrix.mlflow_run_id}, in the experiment `check`, has this matrix.",
    )
