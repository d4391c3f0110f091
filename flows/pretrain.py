"""The main flow: from data to a verified, registered encoder."""

import contextlib
import threading

from prefect import flow
from prefect.states import State
from prefect.task_runners import ThreadPoolTaskRunner
from prefect.utilities.annotations import quote

from jepaflow.configs.files import locked
from jepaflow.configs.schema import Config
from jepaflow.configs.workspace import RunFolder, Workspace
from jepaflow.flows.rounds import evaluate, train_rounds
from jepaflow.flows.runtime.endings import announce, ending, run_name
from jepaflow.flows.runtime.launch import requested_config, start_time, verdict_of
from jepaflow.flows.runtime.runners import placement_for
from jepaflow.flows.runtime.supervision import LiveRun, supervised
from jepaflow.tasks.data.arrivals import StillArriving
from jepaflow.tasks.federation.asking import MOST_SITES_AT_ONCE
from jepaflow.tasks.federation.placement import Placement
from jepaflow.tasks.federation.task import fault_report, prepare, shard_weights
from jepaflow.tasks.housekeeping.skipping import Inputs, NothingToDo, alone, record_skip
from jepaflow.tasks.tracking.results import Results
from jepaflow.tasks.tracking.task import find_origin, open_run, register_model, report
from jepaflow.tasks.verification.task import measure_baselines, probe, verify_model


@flow(
    name="pretrain",
    flow_run_name=run_name,
    task_runner=ThreadPoolTaskRunner(MOST_SITES_AT_ONCE),  # a thread waits for each site, and is made only then
    on_completion=[announce],
    on_failure=[announce],
    on_crashed=[announce],
)
def pretrain(
    config: str | Config = "digits", set: list[str] | None = None, if_changed: bool = False, resume: str | None = None
) -> State:
    """Train an encoder, verify it and register it.

    Args:
        config: A preset, a YAML file, or a whole config.
        set: Changes to it, each KEY=VALUE, such as train.lr=1e-3.
        if_changed: Skip the run if config, data and labels are as last time, and leave files still being written.
        resume: A run to go on with, in its own config: its id, or `last`.
    """
    began, workspace, config = start_time(), Workspace.current(), requested_config(config, set, resume)
    if resume and (verdict := verdict_of(workspace.find_run(resume))):
        return ending(verdict)
    try:
        with alone(config, workspace) if if_changed else contextlib.nullcontext(), placement_for(config) as placement:
            folder = workspace.find_run(resume) if resume else begin(config, placement, workspace, if_changed)
            with supervised(folder, placement, began) as live:
                return ending(report(folder, quote(learn(live)), live.mirror, began))  # type: ignore[call-overload]
    except (NothingToDo, StillArriving) as why:
        return ending(record_skip(config, why, workspace, began))


def begin(config: Config, placement: Placement, workspace: Workspace, if_changed: bool) -> RunFolder:
    with locked(workspace.lock("cache"), shared=True):  # until the run's folder tells gc what data it needs
        origin = find_origin(config)
        data = prepare(origin.config, placement, origin.spec, unattended=if_changed)
        inputs = Inputs.of(config, data.fingerprint)
        if if_changed:
            inputs.require_change(workspace)
        folder = open_run(origin, data)
    inputs.save(folder)
    return folder


def learn(live: LiveRun) -> Results:
    folder, workers = live.folder, live.workers
    start, over = shard_weights(folder), threading.Event()
    baselines = measure_baselines.submit(folder, over)  # they need no trained weights, and fill the rounds' pauses
    try:
        first, last = train_rounds(live, start)
        probed = probe.submit(folder, workers, baselines)  # type: ignore[call-overload]
        trained, untrained = evaluate(live, last, final=True), evaluate(live, first, final=True)
        probing, neighbours = probed.result()
    finally:
        over.set()
    findings = fault_report(folder, live.traces)
    verification = verify_model(folder, trained, untrained, probing.gain, findings, workers)
    registration = register_model(folder, workers, probing.heads) if verification.passed else None

    traces = live.traces.through(last.round)
    return Results(findings, traces, trained, untrained, probing.probes, neighbours, verification, registration)
