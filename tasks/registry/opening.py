"""Opening a run. Whatever is wrong with its config, its labels or its starting weights is raised before it exists."""

from jepaflow.configs.support.workspace import RunFolder, Workspace
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.evaluation.probes import declared_first, labelled_pool
from jepaflow.tasks.evaluation.spectral.attributes import chosen_targets
from jepaflow.tasks.federation.planning import plan_run
from jepaflow.tasks.registry.initial_weights import Init, InitialWeights, initial_weights, with_notes
from jepaflow.tasks.run.description import Run, StartingPoint, save_run
from jepaflow.tasks.tracking.mirror import create_mlflow_run, mark_interrupted_runs


def plan_from(init: Init, data: PreparedData) -> tuple[Run, InitialWeights | None]:
    config, data = init.config, with_notes(data, init.notes)
    start = initial_weights(init, data) if init.source else None
    point = StartingPoint(source=init.source) if init.source else None
    run = plan_run(config, start.data if start else data).model_copy(update={"starting_point": point})
    (labelled_pool if data.readable else declared_first)(run.data, config.verification)
    chosen_targets(data.targets, config.spectral)
    return run, start


def open_folder(init: Init, data: PreparedData) -> RunFolder:
    return new_folder(*plan_from(init, data))


def new_folder(run: Run, start: InitialWeights | None) -> RunFolder:
    workspace = Workspace.current()
    mark_interrupted_runs(workspace)
    folder = workspace.run_folder(create_mlflow_run(run))
    if run.starting_point and start:
        run.starting_point.save(folder, start.weights, start.seen)
    save_run(folder, run)
    return folder
