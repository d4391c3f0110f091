"""The check: does each optimizer run on each workload?"""

from prefect import flow
from prefect.states import Completed, Failed, State
from prefect.task_runners import ThreadPoolTaskRunner
from prefect.utilities.annotations import quote

from jepaflow.configs.schema import Config
from jepaflow.flows.runtime.executors.registry import executor_for
from jepaflow.flows.runtime.prefect_ui import mlflow_link, show_summary
from jepaflow.tasks.experiments.check.matrix import Matrix, log_check
from jepaflow.tasks.experiments.check.plan import Options, plan
from jepaflow.tasks.experiments.check.task import examine, prepare_workloads
from jepaflow.tasks.run.environment import usable_cores


@flow(name="check", task_runner=ThreadPoolTaskRunner(usable_cores()))
def check(
    submission: list[str] | None = None,
    workload: list[str] | None = None,
    all: bool = False,
    search_space: str | None = None,
    steps: int = 1,
    data: list[str] | None = None,
    batch_size: int | None = None,
    identical: bool = False,
    set: list[str] | None = None,
) -> State:
    """Try optimizers on workloads for a step or so. The final state's result is the Matrix.

    Args:
        submission: AlgoPerf submissions' files or folders, or built-in optimizers' names.
        workload: Workloads' names or files; by default `lejepa`.
        all: Every built-in workload; and without a submission, every built-in optimizer.
        search_space: A `tuning_search_space.json`, whose first point is used.
        steps: Training steps, each with an evaluation.
        data: Real data, in place of noise.
        batch_size: In place of the submission's or the workload's.
        identical: Also compare the compiled, bfloat16, two-rank and exported paths with the plain one.
        set: Changes to each workload's config, as KEY=VALUE.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    options = Options.model_validate(given)
    pairs = plan(options)
    with executor_for(Config()) as workers:
        workers.limit(usable_cores())
        prepared = prepare_workloads(quote(pairs)) if data else {}  # type: ignore[call-overload]
        cells = [
            examine.submit(  # type: ignore[call-overload]
                f"{pair.optimizer} on {pair.workload}", quote(pair), quote(prepared.get(pair.workload)), workers
            )
            for pair in pairs
        ]
        matrix = Matrix(cells=tuple(cell.result() for cell in cells))
    run_id = log_check(matrix, options.model_dump(exclude_defaults=True))
    show_summary("\n".join([matrix.headline, *matrix.reasons()]), *matrix.table(), mlflow_link(run_id))
    ending, name = (Completed, "Passed") if matrix.passed else (Failed, "Rejected")
    return ending(name=name, message=matrix.headline, data=matrix.model_copy(update={"mlflow_run_id": run_id}))
