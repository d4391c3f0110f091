"""The drill's stages, as Prefect tasks."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from jepaflow.tasks.experiments.drill.cases import Case, Pair
from jepaflow.tasks.experiments.drill.training import run_pair


@task(name="train-pair", task_run_name="{faulty.truth}-on-{faulty.workload}", cache_policy=NO_CACHE)
def train_pair(healthy: Case, faulty: Case) -> Pair:
    return run_pair(healthy, faulty)
