"""What is done to the workspace's own MLflow database without MLflow."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from jepaflow.configs.support.errors import IntegrityError
from jepaflow.configs.support.files import is_damaged
from jepaflow.configs.support.workspace import Workspace

BUSY_SECONDS = 60
# Where the experiments that jepaflow made keep their artifacts, unless `tracking.artifacts` chose the place.
OTHER_HOMES = """
    select distinct artifact_location from experiments join experiment_tags using (experiment_id)
    where key = 'mlflow.experimentKind' and artifact_location like 'file://%/artifacts' and artifact_location != ?
    and artifact_location not in (select rtrim(value, '/') from params where key = 'tracking.artifacts')
"""
VERSION = """
    select run_id, source from model_versions where name = :name and current_stage != 'Deleted_Internal' and version =
    coalesce(:number, (select version from registered_model_aliases where name = :name and alias = :alias))
"""
# MLflow stores absolute URIs, and has no call that changes them.
URI_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def follow_move(workspace: Workspace) -> None:
    """Call with the lock held. A copy would otherwise read and write the original's models."""
    home = workspace.mlflow_artifacts.as_uri()
    with contextlib.closing(sqlite3.connect(workspace.mlflow_database, BUSY_SECONDS)) as database, database:
        for (old,) in database.execute(OTHER_HOMES, [home]).fetchall():
            for table, column in URI_COLUMNS:
                database.execute(
                    f"update {table} set {column} = :home || substr({column}, length(:old) + 1) "
                    f"where instr({column} || '/', :old || '/') = 1",
                    {"home": home, "old": old},
                )


def stored_version(workspace: Workspace, name: str, alias: str | None, number: str | None) -> Path | None:
    """The folder of a version that is in the workspace. Importing MLflow takes as long as importing torch."""
    if not workspace.mlflow_database.exists():
        return None
    with (
        contextlib.suppress(sqlite3.Error),  # MLflow then says what is wrong
        contextlib.closing(sqlite3.connect(workspace.mlflow_database, BUSY_SECONDS)) as database,
    ):
        for run, source in database.execute(VERSION, {"name": name, "alias": alias, "number": number}):
            folder = workspace.mlflow_artifacts / str(run) / "artifacts" / "model"
            return folder if source == folder.as_uri() and folder.is_dir() else None
    return None


def check_header(workspace: Workspace) -> None:
    """MLflow would try a database that it cannot read for 100 s, in silence."""
    with contextlib.closing(sqlite3.connect(workspace.mlflow_database, BUSY_SECONDS)) as database:
        database.execute("select count(*) from sqlite_master")


@contextlib.contextmanager
def naming_damage(workspace: Workspace) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        path = workspace.mlflow_database
        if "sqlite3" not in f"{type(error).__module__} {error}" or not (path.exists() and is_damaged(path)):
            raise
        raise IntegrityError(
            f"{path}: is damaged. Restore it from a backup, or move it away to start an empty registry. "
            f"The models are intact: each folder {workspace.mlflow_artifacts}/RUN/artifacts/model works as MODEL."
        ) from None
