"""What runs the sites' jobs, as the coordinator sees it, and asking many sites at once."""

import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from jepaflow.configs.federation import at_least
from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.support.text import listed
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.run.jobs import job_function

Reply = TypeVar("Reply", bound=Value)


class SiteFailure(Exception):
    """A site's work ended without a reply. `reason` is `crash`, `hang` or `error`."""

    def __init__(self, reason: str, evidence: str) -> None:
        super().__init__(evidence)
        self.reason, self.evidence = reason, evidence


class Executor(Protocol):
    def call(self, job: str, request: Value, reply: type[Reply], deadline: float | None, site: str = "") -> Reply:
        """Run a job at the named site. Stop it if it passes `deadline` seconds or, without one, sends no heartbeat.

        Many threads call this at once.
        """

    def limit(self, workers: int) -> None:
        """How many jobs the coordinator's own machine can take at once."""

    def close(self) -> None:
        """Stop all work. Closing twice is harmless."""


# A thread waits for each site that is at work, so a larger federation takes turns.
MAX_SITES_AT_ONCE = 1024


class TooFewAnswers(OSError):
    def __init__(self, job: str, failures: Mapping[str, SiteFailure]) -> None:
        super().__init__(
            listed(
                (f"{site} could not {job.replace('_', ' ')}: {why}".rstrip(".") for site, why in failures.items()), 3
            )
        )
        self.failures = failures


def quorum_for(config: Config, data: PreparedData) -> float:
    """The share of the sites that must answer. Where the coordinator has the data itself, none has an excuse."""
    return 1.0 if data.readable else config.federation.needed_share


def answers(job: str, outcomes: Mapping[str, Reply | SiteFailure], quorum: float) -> list[Reply]:
    """The replies, in order, if they are at least the share `quorum` of the outcomes."""
    replies = [outcome for outcome in outcomes.values() if not isinstance(outcome, SiteFailure)]
    if len(replies) < at_least(quorum, len(outcomes)):
        raise TooFewAnswers(job, {site: why for site, why in outcomes.items() if isinstance(why, SiteFailure)})
    return replies


def ask(executor: Executor, job: str, request: Value, reply: type[Reply], site: str) -> Reply | SiteFailure:
    """A worker that died is replaced, so that is worth one more try; a silent site has had its time."""
    for _ in range(2):
        try:
            return executor.call(job, request, reply, None, site)
        except SiteFailure as failure:
            last = failure
        if last.reason != "crash":
            break
    return last


def ask_each(
    executor: Executor, job: str, requests: Mapping[str, Value], reply: type[Reply], quorum: float = 1.0
) -> list[Reply]:
    """`requests` are by site. Sites that fail are left out, as long as the share `quorum` answers."""
    return answers(job, outcomes_of(executor, job, requests, reply), quorum)


def outcomes_of(
    executor: Executor, job: str, requests: Mapping[str, Value], reply: type[Reply]
) -> dict[str, Reply | SiteFailure]:
    threads = ThreadPoolExecutor(MAX_SITES_AT_ONCE)
    try:
        asked = {site: threads.submit(ask, executor, job, request, reply, site) for site, request in requests.items()}
        return {site: outcome.result() for site, outcome in asked.items()}
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # after Ctrl-C, closing the executor ends them


class InProcess:
    """An Executor that does each job in the calling thread. Jobs take turns, since they seed torch's one generator."""

    def __init__(self) -> None:
        self._turn = threading.Lock()

    def call(self, job: str, request: Value, reply: type[Reply], deadline: float | None, site: str = "") -> Reply:
        with self._turn:
            return reply.model_validate(job_function(job)(request, lambda: None))

    def limit(self, workers: int) -> None:
        pass

    def close(self) -> None:
        pass
