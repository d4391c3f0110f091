"""What surrounds a run's stages: locks, skipping, resume, and a report however it ends."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from prefect.states import State
from prefect.utilities.annotations import quote

from jepaflow.configs.schema import Config
from jepaflow.configs.support.credentials import without_credentials
from jepaflow.configs.support.errors import InputError, IntegrityError
from jepaflow.configs.support.files import locked
from jepaflow.configs.support.workspace import RunFolder, Workspace
from jepaflow.flows.runtime.endings import ending
from jepaflow.flows.runtime.executors.registry import executor_for
from jepaflow.flows.runtime.launch import start_time, verdict_of
from jepaflow.flows.runtime.prefect_ui import name_flow_run
from jepaflow.tasks.cleanup.skipping import NothingToDo, record_skip, single_instance
from jepaflow.tasks.data.files.arrivals import StillArriving
from jepaflow.tasks.federation.findings import SiteTraces
from jepaflow.tasks.federation.task import fault_report
from jepaflow.tasks.report.results import Results
from jepaflow.tasks.report.task import report
from jepaflow.tasks.run.description import Run, load_run
from jepaflow.tasks.run.executor import Executor
from jepaflow.tasks.run.summary import Summary, run_title
from jepaflow.tasks.tracking.mirror import Mirror


@dataclass(frozen=True)
class LiveRun:
    folder: RunFolder
    run: Run
    executor: Executor
    mirror: Mirror
    traces: SiteTraces
    ended: threading.Event = field(default_factory=threading.Event)  # tells background tasks to stop


def supervise(
    config: Config,
    resume: str | None,
    if_changed: bool,
    prepare: Callable[[Executor], RunFolder],
    stages: Callable[[LiveRun], Results],
    fall_back: Callable[[Run, Summary, Executor], RunFolder | None] = lambda *_: None,
) -> State:
    """`prepare` opens a new run, unless one is resumed, and `stages` take it to its results.

    Then `fall_back` may open a second run, whose summary is the result if it is promoted.
    """
    began, workspace = start_time(), Workspace.current()
    if resume and (verdict := verdict_of(workspace.find_run(resume))):
        return ending(verdict)

    def finish(folder: RunFolder) -> Summary:
        with _live(folder, executor, began) as live:
            return report(folder, quote(stages(live)), live.mirror, began)  # type: ignore[call-overload]

    try:
        with (
            single_instance(config, workspace) if if_changed else contextlib.nullcontext(),
            executor_for(config) as executor,
        ):
            with locked(workspace.lock("cache"), shared=True):  # until the folder tells gc what data it needs
                folder = workspace.find_run(resume) if resume else prepare(executor)
            summary = finish(folder)
            with locked(workspace.lock("cache"), shared=True):
                second = fall_back(load_run(folder), summary, executor)
            other = finish(second) if second else summary
            return ending(other if other.status == "promoted" else summary)
    except (NothingToDo, StillArriving) as why:
        return ending(record_skip(config, why, workspace, began))


@contextlib.contextmanager
def _live(folder: RunFolder, executor: Executor, began: float) -> Iterator[LiveRun]:
    """An exception leaves with the run's folder attached, as `run_folder`."""
    with _sole_owner(folder):
        run = load_run(folder)
        executor.limit(run.workers)
        links = name_flow_run(run_title(run.config.name, folder.id))
        traces = SiteTraces(folder, [site.name for site in run.data.sites])
        live = LiveRun(folder, run, executor, Mirror(folder, links), traces)
        folder.summary.unlink(missing_ok=True)
        # The coordinator's threads are pinned too: it shares the cores, and its verdicts must repeat on resume.
        threads_before = torch.get_num_threads()
        torch.set_num_threads(run.environment.threads)
        try:
            yield live
        except BaseException as error:
            live.ended.set()
            executor.close()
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
