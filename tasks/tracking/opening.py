"""Opening a run. Whatever is wrong with its config, its labels or its starting weights is raised before it exists."""

from jepaflow.configs.workspace import RunFolder, Workspace
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.federation.run import Run, plan_run, save_run
from jepaflow.tasks.federation.starting_point import StartingPoint
from jepaflow.tasks.spectral.attributes import chosen_targets
from jepaflow.tasks.tracking.mirror import create_mlflow_run, mark_interrupted_runs
from jepaflow.tasks.tracking.origin import Origin, Start, start_of, with_notes
from jepaflow.tasks.verification.probes import declared_first, labelled_pool


def plan_from(origin: Origin, data: PreparedData) -> tuple[Run, Start | None]:
    config, data = origin.config, with_notes(data, origin.notes)
    start = start_of(origin, data) if origin.source else None
    point = StartingPoint(source=origin.source) if origin.source else None
    run = plan_run(config, start.data if start else data).model_copy(update={"starting_point": point})
    (labelled_pool if data.readable else declared_first)(run.data, config.verification)
    chosen_targets(data.targets, config.spectral)
    return run, start


def open_folder(origin: Origin, data: PreparedData) -> RunFolder:
    workspace, (run, start) = Workspace.current(), plan_from(origin, data)
    mark_interrupted_runs(workspace)
    folder = workspace.run_folder(create_mlflow_run(run))
    if run.starting_point and start:
        run.starting_point.save(folder, start.weights, start.seen)
    save_run(folder, run)
    return folder
