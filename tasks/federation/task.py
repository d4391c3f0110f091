"""A round's stages, as Prefect tasks. They take the run's folder, and read what they need from it."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from jepaflow.configs.schema import Config
from jepaflow.configs.support.files import strict_json, write_atomically
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.prepared import HoldoutRule, PreparedData
from jepaflow.tasks.faults.diagnosis import diagnose_run
from jepaflow.tasks.faults.finding import Finding
from jepaflow.tasks.federation.attempts import ask_site
from jepaflow.tasks.federation.findings import SiteTraces, run_findings
from jepaflow.tasks.federation.loop import aggregate_round, screen_replies
from jepaflow.tasks.federation.rounds import open_journal
from jepaflow.tasks.run.description import load_run
from jepaflow.tasks.run.executor import Executor
from jepaflow.tasks.run.journal import Entry, RoundRecord, SiteReply, SiteRequest, read_journal
from jepaflow.tasks.run.preparation import prepare_run


@task(name="prepare-data", cache_policy=NO_CACHE)
def prepare(
    config: Config,
    executor: Executor,
    spec: InputSpec | None = None,
    rule: HoldoutRule | None = None,
    unattended: bool = False,
) -> PreparedData:
    return prepare_run(config, executor, spec=spec, rule=rule, unattended=unattended)


@task(name="shard-weights", cache_policy=NO_CACHE)
def shard_weights(folder: RunFolder) -> RoundRecord:
    return open_journal(folder, load_run(folder))


@task(name="train-site", task_run_name="train-site-{request.site}-round-{request.round}", cache_policy=NO_CACHE)
def train_site(folder: RunFolder, request: SiteRequest, executor: Executor) -> SiteReply:
    run = load_run(folder)
    return ask_site(executor, request, run.config.federation, run.data.sites[request.site].name)


@task(name="screen-updates", cache_policy=NO_CACHE)
def screen_updates(folder: RunFolder, replies: list[SiteReply]) -> list[Entry]:
    return screen_replies(folder, replies)


@task(name="aggregate", cache_policy=NO_CACHE)
def aggregate_and_reshard(folder: RunFolder, entries: list[Entry], traces: SiteTraces, began: float) -> RoundRecord:
    return aggregate_round(folder, entries, traces, began)


@task(name="fault-report", cache_policy=NO_CACHE)
def fault_report(folder: RunFolder, traces: SiteTraces) -> list[Finding]:
    run, history = load_run(folder), read_journal(folder)
    # One round past the journal: a run that crashed may have the cause in the round that it did not finish.
    findings = run_findings(run, history, diagnose_run(traces.through(len(history)), run.config))
    write_atomically(folder.faults, strict_json({"format": 1, "findings": [each.model_dump() for each in findings]}))
    return findings
