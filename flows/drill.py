"""The drill: inject each fault into real training, and see whether the diagnosis names it and its fix cures it."""

from prefect import flow

from jepaflow.tasks.drill.plan import plan
from jepaflow.tasks.drill.score import Score, score
from jepaflow.tasks.drill.task import rehearse
from jepaflow.tasks.tracking.drill import log_drill


@flow(name="drill")
def drill(runs: int, seed: int, sources: list[str]) -> tuple[Score, str]:
    """Returns the score, and the id of the MLflow run that holds it."""
    pairs = [rehearse(healthy, faulty) for healthy, faulty in plan(runs, seed, sources)]
    result = score(pairs)
    return result, log_drill(result, pairs, {"runs": runs, "seed": seed, "sources": ", ".join(sources)})
