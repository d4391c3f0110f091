"""The pipeline's own rounds in one process, without Prefect, MLflow or the gate: for studies of many short runs."""

import functools
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from jepaflow.configs.loading import load_config
from jepaflow.configs.schema import Config
from jepaflow.configs.support.workspace import RunFolder, Workspace
from jepaflow.flows.runtime.executors.registry import executor_for
from jepaflow.models.objectives.base import Objective
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.evaluation.candidate import candidate_of
from jepaflow.tasks.evaluation.head_validation import validate_heads
from jepaflow.tasks.experiments.trial import objective_after, rounds_of
from jepaflow.tasks.federation.attempts import DOWN, ask_site
from jepaflow.tasks.federation.loop import TrainSites, train_in_turn
from jepaflow.tasks.federation.planning import plan_run
from jepaflow.tasks.run.description import Run, load_run
from jepaflow.tasks.run.executor import InProcess
from jepaflow.tasks.run.journal import RoundRecord
from jepaflow.tasks.verification.finetuning import write_stage


@dataclass(frozen=True)
class Trained:
    folder: RunFolder
    run: Run
    history: list[RoundRecord]
    objective: Objective


@contextmanager
def _sites(run: Run) -> Iterator[TrainSites]:
    if not any(injection.fault in DOWN for injection in run.config.inject):
        yield train_in_turn
        return
    with ThreadPoolExecutor(run.sites_a_round) as threads, executor_for(run.config) as workers:
        workers.limit(run.workers)
        yield functools.partial(threads.map, lambda request: ask_site(workers, request, run.config.federation))


def train_in_process(config: Config, data: PreparedData | None = None) -> Trained:
    """Sites take turns, so set `train.threads` to the threads that this process may use.

    A run in which sites crash or hang gets worker processes, since those faults are real.
    """
    workspace = Workspace.current()
    run = plan_run(config, data or prepare_data(config, workspace.cache))
    folder = workspace.run_folder(uuid.uuid4().hex)
    with _sites(run) as ask:
        history = list(rounds_of(folder, run, ask))
    return Trained(folder, run, history, objective_after(folder, run, history[-1]))


def finetune_in_process(pretrained: Trained, labelled: PreparedData, steps: int) -> Objective:
    """The supervised stage on the labels of `labelled`, kept whether or not it beats the frozen encoder."""
    folder, config = pretrained.folder, load_config(pretrained.run.config, {"finetune.steps": steps})
    run = pretrained.run.model_copy(update={"config": config, "data": labelled})
    model = candidate_of(folder, run, pretrained.history[-1])
    (heads,) = validate_heads([(model, labelled)], str(folder.scratch), 1, InProcess())
    stage = write_stage(folder, run, model, heads, run.active)
    load_run.cache_clear()
    *_, last = rounds_of(stage, load_run(stage))
    tuned = objective_after(stage, load_run(stage), last)
    shutil.rmtree(stage.path)
    return tuned
