"""Closing a run with its summary and report, as Prefect tasks."""

import contextlib
import shutil

from prefect import task
from prefect.cache_policies import NO_CACHE

from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.report.page import render_report
from jepaflow.tasks.report.results import FigureRequest, Figures, Results, summarise
from jepaflow.tasks.run.description import load_run
from jepaflow.tasks.run.executor import Executor, SiteFailure
from jepaflow.tasks.run.jobs import DRAW_FIGURES
from jepaflow.tasks.run.journal import read_journal
from jepaflow.tasks.run.summary import Summary
from jepaflow.tasks.tracking.mirror import Mirror


@task(name="draw-figures", cache_policy=NO_CACHE)
def draw(folder: RunFolder, results: Results, executor: Executor) -> Figures | None:
    """None if no local worker could. The report then draws them itself."""
    if load_run(folder).config.runner.kind == "local":
        with contextlib.suppress(SiteFailure):
            request = FigureRequest.of(folder, results)
            return executor.call(DRAW_FIGURES, request, Figures, None)
    return None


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
