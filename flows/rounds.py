"""The rounds of the main flow: sites train, updates are screened and aggregated, and the result is measured."""

import contextlib
from collections.abc import Sequence

from jepaflow.flows.runtime.progress import RoundProgress
from jepaflow.flows.runtime.supervision import LiveRun
from jepaflow.tasks.evaluation.candidate import Candidate, candidate_of
from jepaflow.tasks.evaluation.evaluate import PERIODIC_SAMPLES, Evaluation, evaluation_requests
from jepaflow.tasks.evaluation.task import evaluate_site, merge_sums
from jepaflow.tasks.evaluation.totals import totalled, with_nonce
from jepaflow.tasks.federation.attempts import was_down
from jepaflow.tasks.federation.loop import is_last, run_rounds
from jepaflow.tasks.federation.task import aggregate_and_reshard, screen_updates, train_site
from jepaflow.tasks.run.executor import TooFewAnswers, answers, quorum_for
from jepaflow.tasks.run.journal import RoundRecord, SiteReply, SiteRequest, read_journal


def train_rounds(live: LiveRun, start: RoundRecord) -> tuple[RoundRecord, RoundRecord]:
    """Go on from `start`; returns round 0 and the last round."""
    folder, run = live.folder, live.run

    def train_sites(requests: Sequence[SiteRequest]) -> list[SiteReply]:
        training = [train_site.submit(folder, request, live.executor) for request in requests]
        live.mirror.keep_up()  # while the sites train
        return [site.result() for site in training]

    with RoundProgress(run, start) as progress:
        for record in run_rounds(folder, live.traces, train_sites, screen_updates, aggregate_and_reshard):
            progress.show(record)
            due = record.round and not run.labels and record.round % run.config.verification.every == 0
            if due and not is_last(run, record) and not folder.evaluation(record.round).exists():
                # If the sites stay away, the next round has no quorum and says so.
                with contextlib.suppress(TooFewAnswers):
                    evaluate(live, record, final=False)
    return read_journal(folder)[0], record


def evaluate(live: LiveRun, record: RoundRecord, *, final: bool) -> Evaluation:
    """A round's weights on the sites' held-out samples: on a few during training, in full at the end.

    Round 0 gives the untrained baseline, whatever the run started from.
    """
    candidate = candidate_of(live.folder, live.run, record)
    if record.round == 0 and live.run.starting_point and not live.folder.evaluation(0).exists():
        # A round's first evaluation is the one that is stored, and the curves must begin at the initial weights.
        _measure(live, record, candidate.model_copy(update={"weights": record.result}), final=False)
    return _measure(live, record, candidate, final=final)


def _measure(live: LiveRun, record: RoundRecord, candidate: Candidate, *, final: bool) -> Evaluation:
    folder, run = live.folder, live.run
    samples = run.config.spectral.max_samples if final else PERIODIC_SAMPLES
    recover = final and record.round > 0
    requests = evaluation_requests(
        candidate, run.data, samples, run.environment.threads, str(folder.scratch), recover=recover
    )
    down = () if final or run.data.readable else {run.data.sites[site].name for site in was_down(record)}
    sent = with_nonce({each.site.name: each for each in requests if each.site.name not in down})
    asked = {site: evaluate_site.submit(each, live.executor) for site, each in sent.items()}
    sums = answers("evaluate", {site: task.result() for site, task in asked.items()}, quorum_for(run.config, run.data))
    return merge_sums(folder, record, totalled(sent, sums), recover)
