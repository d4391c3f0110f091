"""The pipeline's own rounds in one process, without Prefect, MLflow or the gate: for studies of many short runs."""

import functools
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from jepaflow.configs.schema import Config
from jepaflow.configs.workspace import RunFolder, Workspace
from jepaflow.flows.runtime.workers import site_workers
from jepaflow.models.objectives.base import Objective
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.faults.diagnosis import diagnose_run
from jepaflow.tasks.federation.attempts import DOWN, ask_site, round_requests
from jepaflow.tasks.federation.journal import RoundRecord
from jepaflow.tasks.federation.messages import SiteReply, SiteRequest
from jepaflow.tasks.federation.rehearsal import collude
from jepaflow.tasks.federation.rounds import close_round, open_journal
from jepaflow.tasks.federation.run import Run, plan_run, save_run
from jepaflow.tasks.federation.screening import screen
from jepaflow.tasks.federation.site import train_site
from jepaflow.tasks.federation.traces import SiteTraces
from jepaflow.tasks.sharding.store import Store


@dataclass(frozen=True)
class Trained:
    folder: RunFolder
    run: Run
    history: list[RoundRecord]
    objective: Objective


@contextmanager
def _sites(run: Run) -> Iterator[Callable[[Sequence[SiteRequest]], Iterable[SiteReply]]]:
    if not any(injection.fault in DOWN for injection in run.config.inject):
        yield lambda requests: [train_site(request, lambda: None) for request in requests]
        return
    with ThreadPoolExecutor(run.sites_a_round) as threads, site_workers() as workers:
        workers.limit(run.workers)
        yield functools.partial(threads.map, lambda request: ask_site(workers, request, run.config.federation))


def train_in_process(config: Config, data: PreparedData | None = None) -> Trained:
    """Sites take turns, so set `train.threads` to the threads that this process may use.

    A rehearsal in which sites crash or hang gets worker processes, since those faults are real.
    """
    workspace = Workspace.current()
    run = plan_run(config, data or prepare_data(config, workspace.cache))
    folder = workspace.run_folder(uuid.uuid4().hex)
    save_run(folder, run)
    history = [open_journal(folder, run)]
    traces = SiteTraces(folder, [site.name for site in run.data.sites])
    with _sites(run) as ask:
        while len(history) <= config.federation.rounds and history[-1].outcome != "stopped":
            began = time.time()
            requests, resting = round_requests(folder, run, history)
            replies = collude(folder, run, history, [*resting, *ask(requests)])
            findings = diagnose_run(traces.through(len(history)), config)
            history.append(close_round(folder, run, screen(folder, run, history, replies), findings, began))
    objective = run.untrained()
    objective.load_state_dict(Store(str(folder.store)).get(history[-1].result).tensors)
    return Trained(folder, run, history, objective.eval())
