"""The one round loop: sites train, their updates are screened, and the accepted ones are aggregated."""

import time
from collections.abc import Callable, Iterator, Sequence

from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.faults.diagnosis import diagnose_run
from jepaflow.tasks.federation.attempts import TrainSites, ask_together, round_requests
from jepaflow.tasks.federation.findings import SiteTraces
from jepaflow.tasks.federation.injection import collude
from jepaflow.tasks.federation.rounds import close_round
from jepaflow.tasks.federation.screening.screen import screen
from jepaflow.tasks.federation.site import train_site
from jepaflow.tasks.run.description import Run, load_run
from jepaflow.tasks.run.journal import Entry, RoundRecord, SiteReply, SiteRequest, read_journal
from jepaflow.tasks.training.device import release_memory


def train_in_turn(requests: Sequence[SiteRequest]) -> list[SiteReply]:
    return [train_site(request, lambda: None) for request in requests]


def screen_replies(folder: RunFolder, replies: list[SiteReply]) -> list[Entry]:
    run, history = load_run(folder), read_journal(folder)
    return screen(folder, run, history, collude(folder, run, history, replies))


def aggregate_round(folder: RunFolder, entries: list[Entry], traces: SiteTraces, began: float) -> RoundRecord:
    run = load_run(folder)
    findings = diagnose_run(traces.through(len(read_journal(folder))), run.config)
    return close_round(folder, run, entries, findings, began)


def run_rounds(
    folder: RunFolder,
    traces: SiteTraces,
    train_sites: TrainSites = train_in_turn,
    screen_updates: Callable[[RunFolder, list[SiteReply]], list[Entry]] = screen_replies,
    aggregate: Callable[[RunFolder, list[Entry], SiteTraces, float], RoundRecord] = aggregate_round,
) -> Iterator[RoundRecord]:
    """Yields the journal's last round, and then each new one as it closes. A flow passes the steps as its tasks."""
    run, record = load_run(folder), read_journal(folder)[-1]
    yield record
    while not is_last(run, record):
        began = time.time()
        release_memory(run.environment.device)
        requests, resting = round_requests(folder, run, read_journal(folder))
        entries = screen_updates(folder, [*ask_together(train_sites, requests, run.config.federation), *resting])
        yield (record := aggregate(folder, entries, traces, began))


def is_last(run: Run, record: RoundRecord) -> bool:
    return record.round >= run.config.federation.rounds or record.outcome == "stopped"
