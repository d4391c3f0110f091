"""Opening, registering and closing a run, as Prefect tasks."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from jepaflow.configs.schema import Config
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.evaluation.probes import Probing
from jepaflow.tasks.faults.finding import Finding
from jepaflow.tasks.registry.drift import drift_findings
from jepaflow.tasks.registry.fitting import FitBase, load_base, plan_fit
from jepaflow.tasks.registry.initial_weights import Init, resolve_init
from jepaflow.tasks.registry.opening import new_folder, open_folder, with_gate_note
from jepaflow.tasks.registry.promotion import Registration, register
from jepaflow.tasks.run.description import load_run
from jepaflow.tasks.run.executor import Executor
from jepaflow.tasks.run.journal import read_journal


@task(name="find-initial-weights", cache_policy=NO_CACHE)
def find_init(config: Config) -> Init:
    return resolve_init(config)


@task(name="open-run", cache_policy=NO_CACHE)
def open_run(init: Init, data: PreparedData) -> RunFolder:
    return open_folder(init, data)


@task(name="find-encoder", cache_policy=NO_CACHE)
def find_encoder(model: str, config: Config) -> FitBase:
    return load_base(model, config)


@task(name="open-fit", cache_policy=NO_CACHE)
def open_fit(base: FitBase, data: PreparedData, preface: str | None) -> RunFolder:
    run, start = plan_fit(base, data, preface)
    return new_folder(with_gate_note(run), start)


@task(name="check-drift", cache_policy=NO_CACHE)
def check_drift(folder: RunFolder, executor: Executor) -> list[Finding]:
    return drift_findings(folder, load_run(folder), executor)


@task(name="register", cache_policy=NO_CACHE)
def register_model(folder: RunFolder, executor: Executor, probing: Probing) -> Registration:
    return register(folder, load_run(folder), read_journal(folder)[-1], executor, probing)
