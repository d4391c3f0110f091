"""`jepaflow drill`: how often the fault report is right."""

import sys
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from jepaflow.cli.result import Result
from jepaflow.configs.errors import InputError

if TYPE_CHECKING:
    from rich.console import Group

    from jepaflow.tasks.drill.score import Score

MOST_RUNS = 10_000


def drill(
    *, runs: int | None = None, seed: int = 0, data: Annotated[tuple[str, ...], Parameter(json_list=False)] = ()
) -> Result:
    """Inject faults into small real trainings, diagnose them blind, and try the suggested fixes.

    Parameters
    ----------
    runs
        Faulty runs, each with a healthy twin; a pair takes about 3 seconds. By default, one for each fault.
    seed
        Draws each run's model, strength, onset and distraction.
    data
        Images with classes to train on; by default `digits`. May be repeated.
    """
    if runs is not None and not 1 <= runs <= MOST_RUNS:
        raise InputError(f"--runs: {runs} is out of range. Give 1 to {MOST_RUNS}.")
    import torch

    from jepaflow.flows.runtime.session import prefect_session
    from jepaflow.tasks.drill.plan import FAULTS
    from jepaflow.tasks.drill.splits import check_sources

    runs, sources = runs or len(FAULTS), list(data or ["digits"])
    check_sources(sources)
    # These models are too small to share out, and one thread gives the same numbers on any number of cores.
    torch.set_num_threads(1)
    print(f"Training {runs} faulty runs and their healthy twins.", file=sys.stderr)
    with prefect_session():
        from jepaflow.flows.drill import drill as flow

        score, run_id = flow(runs, seed, sources)
    return Result({"mlflow_run_id": run_id, **score.metrics(), **score.model_dump()}, _text(score, run_id))


def _text(score: "Score", run_id: str) -> "Group":
    from rich.console import Group

    from jepaflow.cli.verdict import table

    rows = [
        (
            fault,
            f"{tally.right}/{tally.runs}",
            "" if tally.delay is None else f"{tally.delay:g}",
            f"{tally.cured}/{tally.fixes}" if tally.fixes else "",
            ", ".join(verdict for verdict in score.confusion.get(fault, ()) if verdict != fault),
        )
        for fault, tally in [*score.by_fault.items(), ("all", score.faulty)]
    ]
    return Group(
        table(("fault", "named first", "delay, steps", "cured", "taken for"), rows),
        f"Healthy runs with a warning: {score.false_alarms}/{score.healthy_runs}",
        f"MLflow run {run_id}, in the experiment `drill`, has the confusion matrix and every finding.",
    )
