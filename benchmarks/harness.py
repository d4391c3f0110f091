"""The pipeline's own rounds in one process, without Prefect, MLflow or the gate: for studies of many short runs."""

import time
import uuid
from dataclasses import dataclass

from jepaflow.configs.schema import Config
from jepaflow.configs.workspace import RunFolder, Workspace
from jepaflow.models.objectives.base import Objective
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.faults.diagnosis import diagnose_run
from jepaflow.tasks.federation.attempts import round_requests
from jepaflow.tasks.federation.journal import RoundRecord
from jepaflow.tasks.federation.rounds import close_round, open_journal
from jepaflow.tasks.federation.run import Run, plan_run, save_run
from jepaflow.tasks.federation.screening import screen
from jepaflow.tasks.federation.site import train_site
from jepaflow.tasks.federation.traces import SiteTraces
from jepaflow.tasks.sharding.store import Store


@dataclass(frozen=True)
class Trained:
    folder: RunFolder
    run: Run
    history: list[RoundRecord]
    objective: Objective


def train_in_process(config: Config, data: PreparedData | None = None) -> Trained:
    """Sites take turns, so set `train.threads` to the threads that this process may use."""
    workspace = Workspace.current()
    run = plan_run(config, data or prepare_data(config, workspace.cache))
    folder = workspace.run_folder(uuid.uuid4().hex)
    save_run(folder, run)
    history = [open_journal(folder, run)]
    traces = SiteTraces(folder, [site.name for site in run.data.sites])
    while len(history) <= config.federation.rounds and history[-1].outcome != "stopped":
        began = time.time()
        requests, replies = round_requests(folder, run, history)
        replies += [train_site(request, lambda: None) for request in requests]
        findings = diagnose_run(traces.through(len(history)), config)
        history.append(close_round(folder, run, screen(folder, run, history, replies), findings, began))
    objective = run.untrained()
    objective.load_state_dict(Store(str(folder.store)).get(history[-1].result).tensors)
    return Trained(folder, run, history, objective.eval())
