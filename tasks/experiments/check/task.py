"""The check's stages, as Prefect tasks."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.experiments.check.matrix import Cell, Pair
from jepaflow.tasks.run.executor import Executor, SiteFailure

# Seconds until a cell is taken to hang. On noise one takes about a second; evaluating on data or compiling, minutes.
ON_NOISE, OTHERWISE, EACH_STEP = 60, 900, 10


@task(name="prepare-data", cache_policy=NO_CACHE)
def prepare_workloads(pairs: list[Pair]) -> dict[str, PreparedData | str]:
    """For each workload its data, or why that does not suit it. Data that suits none is bad input."""
    from jepaflow.tasks.data.prepare import prepare_data

    found: dict[str, PreparedData | str] = {}
    for workload, config in {pair.workload: pair.config for pair in pairs}.items():
        try:
            found[workload] = prepare_data(config, Workspace.current().cache)
        except InputError as error:
            found[workload] = str(error)
    if all(isinstance(each, str) for each in found.values()):
        raise InputError(next(iter(found.values())))
    return found


@task(name="examine", task_run_name="{name}", cache_policy=NO_CACHE)
def examine(name: str, pair: Pair, data: PreparedData | str | None, workers: Executor) -> Cell:
    if isinstance(data, str):
        return Cell.unsupported(pair, data)
    deadline = (OTHERWISE if data or pair.identical else ON_NOISE) + EACH_STEP * pair.steps
    try:
        return workers.call(
            "jepaflow.tasks.experiments.check.examine:examine", pair.model_copy(update={"data": data}), Cell, deadline
        )
    except SiteFailure as failure:
        return Cell.failed(pair, "hang" if failure.reason == "hang" else "crash", failure.evidence)
