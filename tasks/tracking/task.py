"""Opening, registering and closing a run, as Prefect tasks."""

import shutil

from prefect import task
from prefect.cache_policies import NO_CACHE

from jepaflow.configs.files import write_atomically
from jepaflow.configs.schema import Config
from jepaflow.configs.workspace import RunFolder
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.federation.journal import read_journal
from jepaflow.tasks.federation.placement import Placement
from jepaflow.tasks.federation.run import load_run
from jepaflow.tasks.tracking.mirror import Mirror
from jepaflow.tasks.tracking.opening import open_folder
from jepaflow.tasks.tracking.origin import Origin, origin_of
from jepaflow.tasks.tracking.promotion import register
from jepaflow.tasks.tracking.report import render_report
from jepaflow.tasks.tracking.results import Registration, Results, summarise
from jepaflow.tasks.tracking.summary import Summary
from jepaflow.tasks.verification.head import Head


@task(name="find-origin", cache_policy=NO_CACHE)
def find_origin(config: Config) -> Origin:
    return origin_of(config)


@task(name="open-run", cache_policy=NO_CACHE)
def open_run(origin: Origin, data: PreparedData) -> RunFolder:
    return open_folder(origin, data)


@task(name="register", cache_policy=NO_CACHE)
def register_model(folder: RunFolder, placement: Placement, heads: tuple[Head, ...]) -> Registration:
    return register(folder, load_run(folder), read_journal(folder)[-1], placement, heads)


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
