"""Evaluation and the gate, as Prefect tasks."""

import contextlib
from concurrent.futures import CancelledError
from threading import Event

from prefect import task
from prefect.cache_policies import NO_CACHE

from jepaflow.configs.files import write_atomically
from jepaflow.configs.workspace import RunFolder
from jepaflow.tasks.faults.finding import Finding
from jepaflow.tasks.federation.asking import ask
from jepaflow.tasks.federation.journal import RoundRecord, read_journal
from jepaflow.tasks.federation.placement import Placement, SiteFailure
from jepaflow.tasks.federation.run import load_run
from jepaflow.tasks.verification.candidate import candidate_of
from jepaflow.tasks.verification.evaluation import Evaluation, RoundEvaluation, merge_evaluation
from jepaflow.tasks.verification.gate import Verification
from jepaflow.tasks.verification.judge import judge
from jepaflow.tasks.verification.neighbours import Picture, nearest_neighbours
from jepaflow.tasks.verification.probes import Baselines, Probing, probe_baselines, run_probes
from jepaflow.tasks.verification.ridge_probes import ridge_probes
from jepaflow.tasks.verification.scores import Gain
from jepaflow.tasks.verification.site import EvaluationRequest, Sums


@task(name="evaluate-site", cache_policy=NO_CACHE)
def evaluate_site(request: EvaluationRequest, placement: Placement) -> Sums | SiteFailure:
    return ask(placement, "evaluate", request, Sums, request.site.name)


@task(name="spectral-evaluation", cache_policy=NO_CACHE)
def merge_sums(folder: RunFolder, record: RoundRecord, sums: list[Sums], recover: bool) -> Evaluation:
    run = load_run(folder)
    candidate = candidate_of(folder, run, record)
    evaluation = merge_evaluation(candidate, run.data, sums, str(folder.scratch), recover=recover)
    path = folder.evaluation(record.round)
    if record.outcome != "stopped" and not path.exists():
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, RoundEvaluation(round=record.round, metrics=evaluation.scalars()).model_dump_json())
    return evaluation


@task(name="probe-baselines", cache_policy=NO_CACHE)
def measure_baselines(folder: RunFolder, unwanted: Event) -> Baselines | None:
    run = load_run(folder)
    with contextlib.suppress(CancelledError):
        twin = candidate_of(folder, run, read_journal(folder)[0])
        return probe_baselines(twin, run.data, unwanted) if run.data.readable else None
    return None


@task(name="probe", cache_policy=NO_CACHE)
def probe(folder: RunFolder, placement: Placement, baselines: Baselines | None) -> tuple[Probing, list[list[Picture]]]:
    run = load_run(folder)
    candidate = candidate_of(folder, run, read_journal(folder)[-1])
    if not run.data.readable:
        return ridge_probes(candidate, run.data, str(folder.scratch), run.environment.threads, placement), []
    return run_probes(candidate, run.data, baselines), nearest_neighbours(candidate, run.data)


@task(name="verify", cache_policy=NO_CACHE)
def verify_model(
    folder: RunFolder,
    trained: Evaluation,
    untrained: Evaluation,
    gain: Gain | None,
    findings: list[Finding],
    placement: Placement,
) -> Verification:
    return judge(folder, trained, untrained, gain, findings, placement)
