"""One trial, in a worker: a workload's own loop, or else the rounds of a federation."""

import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import torch

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.support.retries import heartbeats
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.experiments.sweep.rounds import objective_after, rounds_of
from jepaflow.tasks.experiments.workloads.trial import Evaluation, Trial, run_trial
from jepaflow.tasks.experiments.workloads.workload import Workload
from jepaflow.tasks.federation.planning import plan_run
from jepaflow.tasks.run.description import StartingPoint


class TrialRequest(Value):
    """With `scratch`, a folder that it may fill and remove, the trial takes the pipeline's own rounds."""

    config: Config
    data: PreparedData
    scratch: str | None = None
    starting_point: StartingPoint | None = None


class TrialReply(Value):
    """Rounds also give the `weights_hash` that `jepaflow run` would."""

    trial: Trial
    weights_hash: str | None = None


def take_trial(request: TrialRequest, heartbeat: Callable[[], None]) -> TrialReply:
    # A sweep's trials differ in pace by design, so their steps cannot tell a hang: only a frozen process is one.
    with heartbeats(heartbeat):
        torch.set_num_threads(request.config.train.threads or 1)
        if request.scratch is None:
            return TrialReply(trial=run_trial(request.config, request.data))
        try:
            return _federated(request, RunFolder(Path(request.scratch)))
        finally:
            shutil.rmtree(request.scratch, ignore_errors=True)


def _federated(request: TrialRequest, folder: RunFolder) -> TrialReply:
    """The sites take turns, so the clock shows their work together, with screening and aggregation."""
    config, workload = request.config, Workload.of(request.config, request.data)
    run = plan_run(config, request.data).model_copy(update={"starting_point": request.starting_point})
    rounds, count, limit = config.federation.rounds, config.workload.evaluations, config.workload.seconds or math.inf
    due = {-(-rounds * index // count) for index in range(count + 1)}
    evaluations, seconds, cpu_seconds, clocks = [], 0.0, 0.0, None
    for record in rounds_of(folder, run):
        if clocks:
            seconds, cpu_seconds = seconds + time.monotonic() - clocks[0], cpu_seconds + time.process_time() - clocks[1]
        if (record.round in due or seconds >= limit) and record.outcome != "stopped":
            loss = {"train/loss": record.metrics["loss"]} if "loss" in record.metrics else {}
            metrics = workload.evaluate(objective_after(folder, run, record)) | loss
            step = record.round * run.sites_a_round * run.local_steps
            evaluations.append(Evaluation(step=step, seconds=seconds, cpu_seconds=cpu_seconds, metrics=metrics))
        if seconds >= limit:
            break
        clocks = time.monotonic(), time.process_time()
    stopped = record.verdict if record.outcome == "stopped" else None
    trial = Trial(
        status="diverged" if stopped else "finished",
        score=workload.score,
        higher_is_better=workload.higher_is_better,
        target=config.workload.target,
        evaluations=tuple(evaluations),
        notes=(f"Stopped in round {record.round}, {stopped.reason}: {stopped.evidence}",) if stopped else (),
    )
    return TrialReply(trial=trial, weights_hash=record.weights_hash)
