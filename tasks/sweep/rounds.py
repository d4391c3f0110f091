"""The pipeline's own rounds in one process, without Prefect, MLflow or the gate."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from jepaflow.configs.workspace import RunFolder
from jepaflow.models.objectives.base import Objective
from jepaflow.tasks.faults.diagnosis import diagnose_run
from jepaflow.tasks.federation.attempts import round_requests
from jepaflow.tasks.federation.journal import RoundRecord
from jepaflow.tasks.federation.messages import SiteReply, SiteRequest
from jepaflow.tasks.federation.rehearsal import collude
from jepaflow.tasks.federation.rounds import close_round, open_journal
from jepaflow.tasks.federation.run import Run, save_run
from jepaflow.tasks.federation.screening import screen
from jepaflow.tasks.federation.site import train_site
from jepaflow.tasks.federation.traces import SiteTraces
from jepaflow.tasks.sharding.store import Store

AskSites = Callable[[Sequence[SiteRequest]], Iterable[SiteReply]]


def in_turn(requests: Sequence[SiteRequest]) -> list[SiteReply]:
    return [train_site(request, lambda: None) for request in requests]


def rounds_of(folder: RunFolder, run: Run, ask: AskSites = in_turn) -> Iterator[RoundRecord]:
    """Starts the run in an empty folder, and yields each round as it closes, from round 0."""
    save_run(folder, run)
    history = [open_journal(folder, run)]
    traces = SiteTraces(folder, [site.name for site in run.data.sites])
    yield history[0]
    while len(history) <= run.config.federation.rounds and history[-1].outcome != "stopped":
        began = time.time()
        requests, resting = round_requests(folder, run, history)
        replies = collude(folder, run, history, [*ask(requests), *resting])
        findings = diagnose_run(traces.through(len(history)), run.config)
        history.append(close_round(folder, run, screen(folder, run, history, replies), findings, began))
        yield history[-1]


def objective_after(folder: RunFolder, run: Run, record: RoundRecord) -> Objective:
    objective = run.untrained()
    objective.load_state_dict(Store(str(folder.store)).get(record.result).tensors)
    return objective.eval()
