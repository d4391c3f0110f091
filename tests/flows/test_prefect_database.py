import contextlib
import os
import sqlite3
import subprocess
import sys

import pytest

OURS = "from jepaflow.flows.runtime.servers.prefect_server import create_database as make; make(Path(sys.argv[1]))"
THEIRS = "from prefect.server.database import provide_database_interface as db; asyncio.run(db().create_db())"


def contents(path):
    """Each statement as a set of lines, since SQLAlchemy writes a table's constraints in no fixed order."""
    with contextlib.closing(sqlite3.connect(path)) as database:
        schema = database.execute("select name, sql from sqlite_master where sql is not null").fetchall()
        revision = database.execute("select * from alembic_version").fetchall()
    return revision, {name: {line.strip(" ,\t") for line in sql.splitlines()} for name, sql in schema}


@pytest.mark.slow
def test_migrating_in_memory_makes_the_database_that_prefect_would(tmp_path):
    line = [
        sys.executable,
        "-P",
        "-c",
        f"import asyncio, gc, sys; from pathlib import Path; gc.disable(); {OURS}; {THEIRS}",
    ]
    subprocess.run([*line, tmp_path / "ours.db"], env=os.environ | {"PREFECT_HOME": str(tmp_path)}, check=True)
    revision, schema = contents(tmp_path / "ours.db")
    assert "flow_run" in schema
    assert (revision, schema) == contents(tmp_path / "prefect.db")
