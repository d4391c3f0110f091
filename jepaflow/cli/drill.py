"""`jepaflow drill`: how often the fault report is right."""

import sys
from typing import TYPE_CHECKING

from jepaflow.cli.result import Repeated, Result

if TYPE_CHECKING:
    from rich.console import Group

    from jepaflow.tasks.experiments.drill.score import Score


def drill(*, runs: int | None = None, seed: int = 0, data: Repeated = ()) -> Result:
    """Inject faults into small real trainings, diagnose them blind, and try the suggested fixes.

    Parameters
    ----------
    runs
        Faulty runs, each with a healthy control; a pair takes about 3 seconds. By default, one for each fault.
    seed
        Draws each run's model, strength, onset and distraction.
    data
        Images with classes to train on; by default `digits`. May be repeated.
    """
    from jepaflow.flows.runtime.session import prefect_session
    from jepaflow.tasks.experiments.drill.plan import checked_options

    runs, sources = checked_options(runs, data)
    print(f"Training {runs} faulty runs and their healthy controls.", file=sys.stderr)
    with prefect_session():
        from jepaflow.flows.drill import drill as flow

        score, run_id = flow(runs, seed, sources)
    return Result({"mlflow_run_id": run_id, **score.metrics(), **score.model_dump()}, _text(score, run_id))


def _text(score: "Score", run_id: str) -> "Group":
    from rich.console import Group

    from jepaflow.cli.run import table
    from jepaflow.tasks.experiments.drill.score import COLUMNS, false_alarms, score_rows

    return Group(
        table(COLUMNS, score_rows(score)),
        false_alarms(score),
        f"MLflow run {run_id}, in the experiment `drill`, has the confusion matrix and every finding.",
    )
