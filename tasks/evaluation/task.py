"""Evaluation and the gate, as Prefect tasks."""

import contextlib
import sys
from concurrent.futures import CancelledError
from dataclasses import replace
from threading import Event

from prefect import task
from prefect.cache_policies import NO_CACHE

from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.encoders.hub import HUGGING_FACE
from jepaflow.tasks.evaluation.candidate import candidate_of, final_candidate
from jepaflow.tasks.evaluation.evaluate import Evaluation, merge_evaluation
from jepaflow.tasks.evaluation.frozen_features import prepare_frozen
from jepaflow.tasks.evaluation.neighbours import Picture, nearest_neighbours
from jepaflow.tasks.evaluation.probes import Baselines, Probing, probe_at_sites, probe_baselines, run_probes
from jepaflow.tasks.evaluation.site import EvaluationRequest, Sums
from jepaflow.tasks.evaluation.teacher import student_and_teacher
from jepaflow.tasks.run.description import load_run
from jepaflow.tasks.run.executor import Executor, SiteFailure, ask
from jepaflow.tasks.run.journal import RoundEvaluation, RoundRecord, read_journal
from jepaflow.tasks.training.device import return_freed_memory


@task(name="frozen-features", cache_policy=NO_CACHE)
def cache_features(folder: RunFolder, executor: Executor) -> None:
    print("Passing the samples through the frozen model, unless their features are cached…", file=sys.stderr)
    prepare_frozen(folder, load_run(folder), executor)


@task(name="evaluate-site", cache_policy=NO_CACHE)
def evaluate_site(request: EvaluationRequest, executor: Executor) -> Sums | SiteFailure:
    return ask(executor, "evaluate", request, Sums, request.site.name)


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
def measure_baselines(folder: RunFolder, unwanted: Event, finetuned: bool = False) -> Baselines | None:
    """Those of a model that was `finetuned` are scored as it is, on the held-out labels alone."""
    run, start = load_run(folder), read_journal(folder)[0]
    untrained, published = candidate_of(folder, run, start), None
    untrained = untrained.as_finetuned() if finetuned else untrained
    if run.config.model.init.startswith(HUGGING_FACE) and not (untrained.is_adapted or run.is_fit):
        published = untrained.model_copy(update={"weights": start.result})
    with contextlib.suppress(CancelledError):
        return probe_baselines(untrained, run.data, unwanted, published) if run.data.readable else None
    return None


@task(name="probe", cache_policy=NO_CACHE)
def probe(folder: RunFolder, executor: Executor, baselines: Baselines | None) -> tuple[Probing, list[list[Picture]]]:
    run = load_run(folder)
    candidate = final_candidate(folder, run, read_journal(folder)[-1])
    if run.data.readable:
        probing = run_probes(candidate, run.data, baselines)
    else:
        probing = probe_at_sites(candidate, run.data, str(folder.scratch), run.environment.threads, executor)
    return_freed_memory()
    if run.is_fit:  # the rest is about the encoder
        return probing, []
    neighbours = nearest_neighbours(candidate, run.data) if run.data.readable else []
    return replace(probing, distillation=student_and_teacher(candidate, run.data, probing)), neighbours
