"""The short flow: from new labels to new heads on a registered encoder. The main flow also takes this road."""

import sys
from functools import partial

from prefect import flow
from prefect.states import State
from prefect.utilities.annotations import quote

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import printable
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.flows.runtime.endings import announce, run_name
from jepaflow.flows.runtime.supervision import LiveRun, supervise
from jepaflow.tasks.cleanup.skipping import NothingToDo
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.delivery.task import deliver
from jepaflow.tasks.evaluation.task import measure_baselines, probe
from jepaflow.tasks.federation.task import fault_report, prepare, shard_weights
from jepaflow.tasks.registry.champion import champion_version
from jepaflow.tasks.registry.fitting import FitBase, has_enough_labels
from jepaflow.tasks.registry.promotion import head_record
from jepaflow.tasks.registry.task import find_encoder, open_fit, register_model
from jepaflow.tasks.report.results import Results
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.executor import Executor
from jepaflow.tasks.run.summary import Summary
from jepaflow.tasks.verification.new_labels import updates_labels
from jepaflow.tasks.verification.task import verify_fit


@flow(name="fit", flow_run_name=run_name, on_completion=[announce], on_failure=[announce], on_crashed=[announce])
def fit(model: str, config: Config) -> State:
    """Put new heads on a model's encoder, register the result and enter it against the champion."""
    return supervise(config, None, False, partial(_prepare, model, config), fit_and_register)


def _prepare(model: str, config: Config, executor: Executor) -> RunFolder:
    return prepare_fit(find_encoder(model, config), executor)


def prepare_fit(base: FitBase, executor: Executor, preface: str | None = None, unattended: bool = False) -> RunFolder:
    card = base.model.card
    data = prepare(base.config, executor, card.spec, card.holdout_rule, unattended)
    return open_fit(quote(base), data, preface)  # type: ignore[call-overload]


def fit_and_register(live: LiveRun) -> Results:
    folder, executor = live.folder, live.executor
    print(*map(printable, live.run.data.notes), "Fitting the heads…", sep="\n", file=sys.stderr)
    shard_weights(folder)
    probing, _ = probe(folder, executor, measure_baselines(folder, live.ended))
    findings = fault_report(folder, live.traces)
    verification = verify_fit(probing)
    registration = register_model(folder, executor, probing) if verification.passed else None
    results = Results(findings, {}, probing=probing, verification=verification, registration=registration)
    return deliver(folder, executor, quote(results))  # type: ignore[call-overload]


def fit_changed_labels(config: Config, data: PreparedData, executor: Executor) -> RunFolder | None:
    """In place of a training on the same samples as last time. None if labels train the encoder, or no champion
    could take them."""
    if config.finetune.steps or not has_enough_labels(data, config) or not (champion := _champion(config)):
        return None
    if head_record(champion.uri, champion.model.card, data).fingerprint == data.labels_fingerprint:
        raise NothingToDo(f"Only the labels have changed, and {champion.uri} was fitted on them already.")
    return _open_if_possible(champion, executor, "Only the labels had changed, so no encoder was trained.", True)


def fit_unused_labels(run: Run, summary: Summary, executor: Executor) -> RunFolder | None:
    """After a training that left the champion in its place, although it had newer labels."""
    lost = not run.is_fit and summary.status in ("registered", "rejected") and summary.heads
    if not lost or not (champion := _champion(run.config)):
        return None
    if not updates_labels(run.data, head_record(champion.uri, champion.model.card, run.data)):
        return None
    preface = f"Run {summary.run_id[:8]} was {summary.status}, so its labels went to the champion's encoder."
    print(printable(summary.reason), preface, sep="\n", file=sys.stderr)
    return _open_if_possible(champion, executor, preface, False)


def _champion(config: Config) -> FitBase | None:
    version = champion_version(config.model_name) if config.registry.promote else None
    return find_encoder(f"models:/{config.model_name}/{version}", config) if version else None


def _open_if_possible(champion: FitBase, executor: Executor, preface: str, unattended: bool) -> RunFolder | None:
    try:
        return prepare_fit(champion, executor, preface, unattended)
    except InputError as error:
        print(printable(f"The champion cannot be fitted on this data: {error}"), file=sys.stderr)
        return None
