"""The gate, applied to a run: against the untrained twin, and against the weights that the run started from."""

from collections.abc import Sequence

from jepaflow.configs.workspace import RunFolder
from jepaflow.tasks.data.wording import listed
from jepaflow.tasks.faults.finding import Finding
from jepaflow.tasks.federation.journal import read_journal
from jepaflow.tasks.federation.placement import Placement
from jepaflow.tasks.federation.run import load_run
from jepaflow.tasks.verification.candidate import candidate_of
from jepaflow.tasks.verification.duel import Duel
from jepaflow.tasks.verification.evaluation import Evaluation
from jepaflow.tasks.verification.gate import Check, Verification, verify
from jepaflow.tasks.verification.scores import Gain


def judge(
    folder: RunFolder,
    trained: Evaluation,
    untrained: Evaluation,
    probe_gain: Gain | None,
    findings: Sequence[Finding],
    placement: Placement,
) -> Verification:
    run, history = load_run(folder), read_journal(folder)
    candidate = candidate_of(folder, run, history[-1])
    start, over_start = candidate.twin(), None
    if run.starting_point:
        start = candidate.model_copy(update={"weights": history[0].result})
        seen, scratch = run.starting_point.seen(folder), str(folder.scratch)
        duel = Duel((candidate, run.data), (start, run.data), seen, scratch, run.environment.threads, placement)
        over_start = duel.gain()
    verification = verify(candidate.load(), start.load(), trained, untrained, probe_gain, findings, over_start)
    if not trained.absent:
        return verification
    reason = f"Not measured at {listed(trained.absent)}: no answer came, or too few samples are held out there."
    remark = Check(name="all_sites_measured", result="skipped", value=len(trained.absent), threshold=0, reason=reason)
    return verification.model_copy(update={"checks": (remark, *verification.checks)})
