"""The data stage, as a Prefect task."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from jepaflow.configs.schema import Config
from jepaflow.configs.workspace import Workspace
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import PreparedData


@task(name="prepare-data", cache_policy=NO_CACHE)
def prepare(config: Config, unattended: bool = False) -> PreparedData:
    return prepare_data(config, Workspace.current().cache, unattended=unattended)
