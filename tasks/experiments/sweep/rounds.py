"""The pipeline's own rounds in one process, without Prefect, MLflow or the gate."""

from collections.abc import Iterator

from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.objectives.base import Objective
from jepaflow.tasks.federation.findings import SiteTraces
from jepaflow.tasks.federation.loop import TrainSites, run_rounds, train_in_turn
from jepaflow.tasks.federation.rounds import open_journal
from jepaflow.tasks.run.description import Run, save_run
from jepaflow.tasks.run.journal import RoundRecord
from jepaflow.tasks.sharding.store import Store


def rounds_of(folder: RunFolder, run: Run, train_sites: TrainSites = train_in_turn) -> Iterator[RoundRecord]:
    """Starts the run in an empty folder, and yields each round as it closes, from round 0."""
    save_run(folder, run)
    open_journal(folder, run)
    return run_rounds(folder, SiteTraces(folder, [site.name for site in run.data.sites]), train_sites)


def objective_after(folder: RunFolder, run: Run, record: RoundRecord) -> Objective:
    objective = run.untrained()
    objective.load_state_dict(Store(str(folder.store)).get(record.result).tensors)
    return objective.eval()
