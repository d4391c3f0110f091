"""What became of a trial, kept on disk so that no sweep runs it twice."""

import contextlib
import time
from typing import Literal

from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import IntegrityError
from jepaflow.configs.support.files import write_atomically
from jepaflow.tasks.experiments.sweep.plan import Plan, PlannedTrial
from jepaflow.tasks.experiments.sweep.trial import TrialReply, take_trial
from jepaflow.tasks.experiments.workloads.trial import Trial
from jepaflow.tasks.run.executor import Executor, SiteFailure


class TrialResult(Value):
    """Either the `trial`, which may have diverged, or the `error` that ended it. An error is never kept."""

    format: int = 1
    started: float
    ended: float
    trial: Trial | None = None
    weights_hash: str | None = None
    error: str | None = None

    @property
    def status(self) -> Literal["finished", "diverged", "failed"]:
        return self.trial.status if self.trial else "failed"

    def __str__(self) -> str:
        if self.trial is None:
            return f"failed, {self.error}"
        return f"{self.trial.final.metrics[self.trial.score]:#.4g}" if self.status == "finished" else self.status


def kept_result(planned: PlannedTrial) -> TrialResult | None:
    with contextlib.suppress(FileNotFoundError, IntegrityError):  # a damaged one is taken again
        return TrialResult.read(planned.path)
    return None


def new_result(plan: Plan, planned: PlannedTrial, executor: Executor) -> TrialResult:
    """A worker that died, or a node that was lost, is worth `federation.retries` more tries."""
    for _ in range(planned.config.federation.retries + 1):
        started = time.time()
        try:
            reply = executor.call(f"{take_trial.__module__}:take_trial", plan.request(planned), TrialReply, None)
        except SiteFailure as failure:
            result = TrialResult(started=started, ended=time.time(), error=failure.evidence)
            if failure.reason == "error":
                break
        else:
            result = TrialResult(started=started, ended=time.time(), trial=reply.trial, weights_hash=reply.weights_hash)
            planned.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(planned.path, result.model_dump_json())
            break
    return result
