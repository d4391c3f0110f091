"""Opening a run. Whatever is wrong with its config, its labels or its starting weights is raised before it exists."""

from jepaflow.configs.support.workspace import RunFolder, Workspace
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.evaluation.head_validation import declared_first, labelled_pool
from jepaflow.tasks.evaluation.protocol import MIN_LABELS
from jepaflow.tasks.evaluation.spectral.attributes import chosen_targets
from jepaflow.tasks.federation.planning import plan_run
from jepaflow.tasks.registry.initial_weights import Init, InitialWeights, initial_weights, with_notes
from jepaflow.tasks.run.description import Run, StartingPoint, save_run
from jepaflow.tasks.tracking.mirror import create_mlflow_run, mark_interrupted_runs
from jepaflow.tasks.verification.finetuning import check_finetuning


def plan_from(init: Init, data: PreparedData) -> tuple[Run, InitialWeights | None]:
    config, data = init.config, with_notes(data, init.notes)
    start = initial_weights(init, data) if init.source else None
    point = StartingPoint(source=init.source) if init.source else None
    run = plan_run(config, start.data if start else data).model_copy(update={"starting_point": point})
    run = with_gate_note(run)
    if config.finetune.steps:
        check_finetuning(config, run.data)
    chosen_targets(data.targets, config.spectral)
    return run, start


def with_gate_note(run: Run) -> Run:
    """Where there are several labels, says which one decides. Raises if the one that the config names cannot."""
    data, config = run.data, run.config.verification
    if data.readable:
        usable = [protocol.target for protocol in labelled_pool(data, config)[1]]
    else:
        usable = [
            each for each in declared_first(data, config) if each.labelled >= MIN_LABELS and len(each.classes) != 1
        ]
    if not usable:
        note = f"Gate: no label decides, since that takes {MIN_LABELS} labelled samples"
    elif config.target:
        note = f"Gate: the label {config.target!r} decides"
    else:
        note = f"Gate: the label {usable[0].name!r} decides. To choose another, set verification.target"
    return run.model_copy(update={"data": with_notes(data, [note] * (len(data.targets) > 1))})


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
