"""Asking sites for a round: who is asked, with what, and how often."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jepaflow.configs.federation import FederationConfig, at_least
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.seeding import seed_for
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.executor import Executor, SiteFailure
from jepaflow.tasks.run.journal import RoundRecord, SiteReply, SiteRequest, Verdict
from jepaflow.tasks.run.masking import new_nonce

DOWN = ("crash", "hang")
LONGEST_REST = 15

TrainSites = Callable[[Sequence[SiteRequest]], Iterable[SiteReply]]


def quorum(config: FederationConfig, drawn: int) -> int:
    return at_least(config.needed_share, drawn)


def drawn_sites(run: Run, number: int) -> list[int]:
    draw = np.random.default_rng(seed_for(run.config.seed, "sites", number))
    return sorted(draw.choice(run.active, run.sites_a_round, replace=False).tolist())


def site_request(folder: RunFolder, history: Sequence[RoundRecord], site: int) -> SiteRequest:
    """The request for the round that follows `history`."""
    state = last_update = None
    for record in reversed(history):
        entry = record.by_site.get(site)
        last_update = last_update or (entry and entry.reply.update) or None
        if entry and entry.accepted and record.outcome == "applied":
            state = entry.reply.state
            break
    return SiteRequest(
        run_folder=str(folder.path),
        site=site,
        round=len(history),
        weights=history[-1].result,
        state=state,
        last_update=last_update,
    )


def round_requests(
    folder: RunFolder, run: Run, history: Sequence[RoundRecord]
) -> tuple[list[SiteRequest], list[SiteReply]]:
    """The next round's requests, and the replies that stand in for sites that are resting after being down."""
    drawn = drawn_sites(run, len(history))
    resting = [site for site in drawn if _is_resting(history, site)]
    if len(drawn) - len(resting) < max(quorum(run.config.federation, len(drawn)), run.config.federation.fewest_updates):
        resting = []
    failure = Verdict(reason="resting", evidence="it was down in its last rounds, and is asked again later")
    return (
        [site_request(folder, history, site) for site in drawn if site not in resting],
        [SiteReply(site=site, attempt=0, failure=failure) for site in resting],
    )


def ask_site(executor: Executor, request: SiteRequest, config: FederationConfig, site: str = "") -> SiteReply:
    """A retry computes the same update, since the attempt's number seeds nothing."""
    for attempt in [request.attempt] if config.secure else range(1, config.retries + 2):
        try:
            numbered = request.model_copy(update={"attempt": attempt})
            return executor.call("train", numbered, SiteReply, config.deadline, site)
        except SiteFailure as failure:
            verdict = Verdict(reason=failure.reason, evidence=f"{failure.evidence} (attempt {attempt})")
    return SiteReply(site=request.site, attempt=attempt, failure=verdict)


def ask_together(train_sites: TrainSites, requests: Sequence[SiteRequest], config: FederationConfig) -> list[SiteReply]:
    """A mask is used once, so under secure aggregation a retry is of all the sites, with new ones."""
    if not config.secure:
        return list(train_sites(requests))
    for attempt in range(1, config.retries + 2):
        fresh = {"attempt": attempt, "nonce": new_nonce()}
        replies = list(train_sites([request.model_copy(update=fresh) for request in requests]))
        if all(reply.update for reply in replies):
            break
    return replies


def was_down(record: RoundRecord) -> list[int]:
    failures = ((entry.site, entry.reply.failure) for entry in record.entries)
    return [site for site, failure in failures if failure and failure.reason in (*DOWN, "resting")]


def _is_resting(history: Sequence[RoundRecord], site: int) -> bool:
    """A site that was down 1, 2, 3, 4… times running sits out 0, 1, 3, 7… rounds, so it cannot hold up every one."""
    downs = []
    for record in reversed(history):
        if entry := record.by_site.get(site):
            reason = entry.reply.failure.reason if entry.reply.failure else None
            if reason in DOWN:
                downs.append(record.round)
            elif reason != "resting":
                break
    return bool(downs) and len(history) - downs[0] <= min(2 ** (len(downs) - 1) - 1, LONGEST_REST)
