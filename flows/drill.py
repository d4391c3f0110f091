"""The drill: inject each fault into real training, and see whether the diagnosis names it and its fix cures it."""

import torch
from prefect import flow

from jepaflow.flows.runtime.prefect_ui import mlflow_link, show_summary
from jepaflow.tasks.experiments.drill.plan import checked_options, plan
from jepaflow.tasks.experiments.drill.score import COLUMNS, Score, false_alarms, log_drill, score, score_rows
from jepaflow.tasks.experiments.drill.task import train_pair


@flow(name="drill")
def drill(runs: int | None = None, seed: int = 0, data: list[str] | None = None) -> tuple[Score, str]:
    """Inject faults into small real trainings, diagnose them blind, and try the suggested fixes.

    Args:
        runs: Faulty runs, each with a healthy control. By default, one for each fault.
        seed: Draws each run's model, strength, onset and distraction.
        data: Images with classes to train on; by default `digits`.
    """
    runs, sources = checked_options(runs, data)
    # These models are too small to share out, and one thread gives the same numbers on any number of cores.
    torch.set_num_threads(1)
    pairs = [train_pair(healthy, faulty) for healthy, faulty in plan(runs, seed, sources)]
    result = score(pairs)
    run_id = log_drill(result, pairs, {"runs": runs, "seed": seed, "sources": ", ".join(sources)})
    show_summary(false_alarms(result), COLUMNS, score_rows(result), mlflow_link(run_id))
    return result, run_id
