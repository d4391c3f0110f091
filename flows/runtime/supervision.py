"""Holding a run while it is live, so that however it ends, its folder and MLflow say so."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from prefect.runtime import flow_run
from prefect.utilities.urls import url_for

from jepaflow.configs.credentials import without_credentials
from jepaflow.configs.errors import InputError, IntegrityError
from jepaflow.configs.files import locked
from jepaflow.configs.workspace import RunFolder
from jepaflow.tasks.federation.placement import Placement
from jepaflow.tasks.federation.run import Run, load_run
from jepaflow.tasks.federation.task import fault_report
from jepaflow.tasks.federation.traces import SiteTraces
from jepaflow.tasks.tracking.mirror import Mirror
from jepaflow.tasks.tracking.results import Results
from jepaflow.tasks.tracking.task import report


@dataclass(frozen=True)
class LiveRun:
    folder: RunFolder
    run: Run
    workers: Placement
    mirror: Mirror
    traces: SiteTraces


@contextlib.contextmanager
def supervised(folder: RunFolder, workers: Placement, began: float) -> Iterator[LiveRun]:
    """An exception leaves with the run's folder attached, as `run_folder`."""
    with _sole_owner(folder):
        run = load_run(folder)
        workers.limit(run.workers)
        links = {"prefect.flow_run_id": flow_run.id, "prefect.flow_run_url": url_for("flow-run", flow_run.id) or ""}
        traces = SiteTraces(folder, [site.name for site in run.data.sites])
        live = LiveRun(folder, run, workers, Mirror(folder, links), traces)
        folder.summary.unlink(missing_ok=True)
        # The coordinator's threads are pinned too: it shares the cores, and its verdicts must repeat on resume.
        threads_before = torch.get_num_threads()
        torch.set_num_threads(run.environment.threads)
        try:
            yield live
        except BaseException as error:
            workers.close()
            error.run_folder = folder  # type: ignore[attr-defined]
            _report_failure(live, error, began)
            raise
        finally:
            torch.set_num_threads(threads_before)


@contextlib.contextmanager
def _sole_owner(folder: RunFolder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for tries_left in reversed(range(5)):  # `jepaflow runs` holds the lock for an instant
            try:
                stack.enter_context(locked(folder.lock, wait=False))
                break
            except BlockingIOError:
                if not tries_left:
                    raise InputError(f"run {folder.id} is still running. Wait for it, or stop it first.") from None
                time.sleep(0.05)
        yield


def _report_failure(live: LiveRun, error: BaseException, began: float) -> None:
    interrupted = not isinstance(error, Exception)
    what = "Interrupted." if interrupted else f"{type(error).__name__}: {without_credentials(str(error)).rstrip('.')}."
    # Plain calls, not tasks: Prefect may be what broke.
    try:
        findings = fault_report.fn(live.folder, live.traces)
        advice = f"{what} To go on: jepaflow run --resume {live.folder.id}"
        results = Results(findings, live.traces.through(0), error=advice, damaged=isinstance(error, IntegrityError))
        report.fn(live.folder, results, live.mirror, began, interrupted)
    except Exception as second:
        print(f"The failure could not be fully recorded: {without_credentials(str(second))}", file=sys.stderr)
        with contextlib.suppress(Exception):
            live.mirror.mark_failed()
