"""The main flow: from data to a verified, registered encoder."""

from dataclasses import replace
from functools import partial

from prefect import flow
from prefect.states import State
from prefect.task_runners import ThreadPoolTaskRunner
from prefect.utilities.annotations import quote

from jepaflow.configs.schema import Config
from jepaflow.configs.support.workspace import RunFolder, Workspace
from jepaflow.flows.finetune import finetune
from jepaflow.flows.fit import fit_and_register, fit_changed_labels, fit_unused_labels
from jepaflow.flows.rounds import evaluate, train_rounds
from jepaflow.flows.runtime.endings import announce, run_name
from jepaflow.flows.runtime.launch import requested_config
from jepaflow.flows.runtime.supervision import LiveRun, supervise
from jepaflow.tasks.cleanup.skipping import Inputs
from jepaflow.tasks.delivery.task import deliver
from jepaflow.tasks.evaluation.task import cache_features, measure_baselines, probe
from jepaflow.tasks.federation.task import fault_report, prepare, shard_weights
from jepaflow.tasks.registry.task import check_drift, find_init, open_run, register_model
from jepaflow.tasks.report.results import Results
from jepaflow.tasks.report.task import draw
from jepaflow.tasks.run.executor import MAX_SITES_AT_ONCE, Executor
from jepaflow.tasks.verification.finetuning import stage_findings
from jepaflow.tasks.verification.task import verify_model


@flow(
    name="pretrain",
    flow_run_name=run_name,
    task_runner=ThreadPoolTaskRunner(MAX_SITES_AT_ONCE),  # a thread waits for each site, and is made only then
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
            If only the labels changed, fit the champion's heads.
        resume: A run to go on with, in its own config: its id, or `last`.
    """
    config = requested_config(config, set, resume)
    opening = partial(prepare_run, config, if_changed)
    return supervise(config, resume, if_changed, opening, train_and_register, fit_unused_labels)


def prepare_run(config: Config, if_changed: bool, executor: Executor) -> RunFolder:
    init = find_init(config)
    data = prepare(init.config, executor, init.spec, unattended=if_changed)
    inputs = Inputs.of(config, data.fingerprint, data.samples_fingerprint)
    only_labels = if_changed and inputs.require_change(Workspace.current()) == "labels"
    folder = (fit_changed_labels(config, data, executor) if only_labels else None) or open_run(init, data)
    inputs.save(folder)
    return folder


def train_and_register(live: LiveRun) -> Results:
    if live.run.is_fit:
        return fit_and_register(live)
    folder, executor = live.folder, live.executor
    if live.run.config.model.frozen:
        cache_features(folder, executor)
    start = shard_weights(folder)
    baselines = measure_baselines.submit(folder, live.ended)  # they need no trained weights, so they start now
    first, last = train_rounds(live, start)
    tuning = finetune(live) if live.run.config.finetune.steps and last.outcome != "stopped" else None
    if tuning and tuning.kept:
        baselines = measure_baselines.submit(folder, live.ended, finetuned=True)
    probed = probe.submit(folder, executor, baselines)  # type: ignore[call-overload]
    trained, untrained = evaluate(live, last, final=True), evaluate(live, first, final=True)
    probing, neighbours = probed.result()
    findings = [*fault_report(folder, live.traces), *stage_findings(folder), *check_drift(folder, executor)]
    verification = verify_model(folder, trained, untrained, probing.gain, findings, executor)
    traces = live.traces.through(last.round)
    results = Results(findings, traces, trained, untrained, probing, neighbours, verification, finetuning=tuning)

    figures = draw.submit(folder, quote(results), executor)  # type: ignore[call-overload]
    if verification.passed:
        results = replace(results, registration=register_model(folder, executor, probing))
    results = deliver(folder, executor, quote(results))  # type: ignore[call-overload]
    return replace(results, figures=figures.result())
