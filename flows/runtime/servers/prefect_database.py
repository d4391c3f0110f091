"""Making a workspace's Prefect database.

Left to itself, Prefect sends the migrations' seven thousand queries one by one through a thread to a file. The same
migrations in memory take a third of the time.
"""

import contextlib
import sqlite3
import warnings
from pathlib import Path

import sqlalchemy
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from prefect.server.database.alembic_commands import alembic_config
from prefect.server.database.orm_models import AioSqliteORMConfiguration, Base

from jepaflow.configs.support.files import write_atomically


def create_database(path: Path) -> None:
    scripts = ScriptDirectory.from_config(alembic_config())
    scripts.version_locations = [str(AioSqliteORMConfiguration().versions_dir)]
    with contextlib.closing(sqlite3.connect(":memory:")) as memory, warnings.catch_warnings(action="ignore"):
        with sqlalchemy.create_engine("sqlite://", creator=lambda: memory).connect() as connection:
            options = {"target_metadata": Base.metadata, "transaction_per_migration": True}
            context = MigrationContext.configure(connection, opts=options)
            with Operations.context(context):
                for script in reversed(list(scripts.walk_revisions())):
                    with context.begin_transaction(_per_migration=True):
                        script.module.upgrade()
            context.stamp(scripts, "head")
            connection.commit()
        write_atomically(path, memory.serialize())
