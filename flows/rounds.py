"""The rounds of the main flow: sites train, updates are screened and aggregated, and the result is measured."""

import contextlib
import time

from jepaflow.flows.runtime.progress import RoundProgress
from jepaflow.flows.runtime.supervision import LiveRun
from jepaflow.tasks.federation.asking import TooFewAnswers, answers, quorum_for
from jepaflow.tasks.federation.attempts import round_requests, was_down
from jepaflow.tasks.federation.journal import RoundRecord, read_journal
from jepaflow.tasks.federation.task import aggregate_and_reshard, screen_updates, train_site
from jepaflow.tasks.verification.candidate import candidate_of
from jepaflow.tasks.verification.evaluation import GLANCE_SAMPLES, Evaluation, evaluation_requests
from jepaflow.tasks.verification.task import evaluate_site, merge_sums


def train_rounds(live: LiveRun, record: RoundRecord) -> tuple[RoundRecord, RoundRecord]:
    """Go on from `record`; returns round 0 and the last round."""
    folder, config = live.folder, live.run.config
    with RoundProgress(live.run, record) as progress:
        while record.round < config.federation.rounds and record.outcome != "stopped":
            due = record.round and record.round % config.verification.every == 0
            if due and not folder.evaluation(record.round).exists():
                # A glance is not worth a run: if the sites stay away, the next round has no quorum and says so.
                with contextlib.suppress(TooFewAnswers):
                    evaluate(live, record, final=False)

            began = time.time()
            requests, resting = round_requests(folder, live.run, read_journal(folder))
            training = [train_site.submit(folder, request, live.workers) for request in requests]
            live.mirror.keep_up()  # while the sites train
            entries = screen_updates(folder, [*(site.result() for site in training), *resting])
            record = aggregate_and_reshard(folder, entries, live.traces, began)
            progress.show(record)
    return read_journal(folder)[0], record


def evaluate(live: LiveRun, record: RoundRecord, *, final: bool) -> Evaluation:
    """A round's weights on the sites' held-out samples: a glance during training, in full at the end."""
    folder, run = live.folder, live.run
    samples = run.config.spectral.max_samples if final else GLANCE_SAMPLES
    recover = final and record.round > 0
    requests = evaluation_requests(
        candidate_of(folder, run, record),
        run.data,
        samples,
        run.environment.threads,
        str(folder.scratch),
        recover=recover,
    )
    down = () if final or run.data.readable else {run.data.sites[site].name for site in was_down(record)}
    asked = {
        each.site.name: evaluate_site.submit(each, live.workers) for each in requests if each.site.name not in down
    }
    sums = answers("evaluate", {site: task.result() for site, task in asked.items()}, quorum_for(run.config, run.data))
    return merge_sums(folder, record, sums, recover)
