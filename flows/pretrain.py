"""The main flow: from data to a verified, registered encoder."""

import time

from prefect import flow
from prefect.states import Completed, Failed, State
from prefect.task_runners import ThreadPoolTaskRunner
from prefect.utilities.annotations import quote

from jepaflow.configs.schema import Config
from jepaflow.configs.workspace import Workspace
from jepaflow.flows.rounds import evaluate, train_rounds
from jepaflow.flows.runtime.supervision import supervised
from jepaflow.flows.runtime.workers import TASK_THREADS, site_workers
from jepaflow.tasks.data.task import prepare
from jepaflow.tasks.federation.task import fault_report, shard_weights
from jepaflow.tasks.tracking.results import Results
from jepaflow.tasks.tracking.task import open_run, register_model, report
from jepaflow.tasks.verification.task import probe, verify_model


@flow(name="pretrain", flow_run_name="{config.name}", task_runner=ThreadPoolTaskRunner(TASK_THREADS))
def pretrain(config: Config, resume: str | None = None, began: float | None = None) -> State:
    """Ends in a state named after the run's status, whose result is the run's Summary."""
    began = began or time.time()
    folder = Workspace.current().find_run(resume) if resume else open_run(config, prepare(config))
    with site_workers() as workers, supervised(folder, workers, began) as live:
        first, last = train_rounds(live, shard_weights(folder))

        probed = probe.submit(folder)
        trained, untrained = evaluate(live, last, final=True), evaluate(live, first, final=True)
        probing, neighbours = probed.result()
        findings = fault_report(folder, live.traces)
        verification = verify_model(folder, trained, untrained, probing.gain, findings)
        registration = register_model(folder, workers) if verification.passed else None

        traces = live.traces.through(last.round)
        results = Results(findings, traces, trained, untrained, probing.probes, neighbours, verification, registration)
        summary = report(folder, quote(results), live.mirror, began)  # type: ignore[call-overload]
    ending = Completed if summary.passed else Failed
    return ending(name=summary.status.capitalize(), message=summary.reason, data=summary)
