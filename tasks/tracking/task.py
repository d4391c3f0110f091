"""Opening, registering and closing a run, as Prefect tasks."""

import shutil

from prefect import task
from prefect.cache_policies import NO_CACHE

from jepaflow.configs.files import write_atomically
from jepaflow.configs.schema import Config
from jepaflow.configs.workspace import RunFolder, Workspace
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.federation.journal import read_journal
from jepaflow.tasks.federation.placement import Placement
from jepaflow.tasks.federation.run import load_run, plan_run, save_run
from jepaflow.tasks.spectral.attributes import chosen_targets
from jepaflow.tasks.tracking.mirror import Mirror, create_mlflow_run, mark_interrupted_runs
from jepaflow.tasks.tracking.promotion import register
from jepaflow.tasks.tracking.report import render_report
from jepaflow.tasks.tracking.results import Registration, Results, summarise
from jepaflow.tasks.tracking.summary import Summary
from jepaflow.tasks.verification.probes import labelled_pool


@task(name="open-run", cache_policy=NO_CACHE)
def open_run(config: Config, data: PreparedData) -> RunFolder:
    workspace, run = Workspace.current(), plan_run(config, data)
    # A mistyped or too scarce label is an error now, not after training.
    labelled_pool(data, config.verification)
    chosen_targets(data.targets, config.spectral)
    mark_interrupted_runs(workspace)
    folder = workspace.run_folder(create_mlflow_run(run))
    save_run(folder, run)
    return folder


@task(name="register", cache_policy=NO_CACHE)
def register_model(folder: RunFolder, placement: Placement) -> Registration:
    return register(folder, load_run(folder), read_journal(folder)[-1], placement)


@task(name="report", cache_policy=NO_CACHE)
def report(folder: RunFolder, results: Results, mirror: Mirror, began: float, interrupted: bool = False) -> Summary:
    run, history = load_run(folder), read_journal(folder)
    shutil.rmtree(folder.scratch, ignore_errors=True)
    summary = summarise(folder, run, history, results, began)
    write_atomically(folder.report, render_report(folder, run, history, results, summary))
    if results.error:  # whatever broke may be MLflow itself
        write_atomically(folder.summary, summary.model_dump_json(indent=1))
    mirror.close(summary, interrupted)
    # Last, since a run with a verdict on disk is done, and resume leaves it alone.
    write_atomically(folder.summary, summary.model_dump_json(indent=1))
    return summary
