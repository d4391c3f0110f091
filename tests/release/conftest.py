import contextlib
import sqlite3
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from jepaflow.cli.main import app
from jepaflow.configs.support.workspace import Workspace

ARCHIVES = sorted(Path(__file__).parent.glob("workspace-*.tar.xz"))
MADE_AT = "/tmp/jepaflow-release"


def unpacked(archive, home):
    with tarfile.open(archive) as tar:
        tar.extractall(home, filter="data")
    workspace = Workspace(home / "workspace")
    with contextlib.closing(sqlite3.connect(workspace.mlflow_database)) as database:
        database.executescript((workspace.path / "mlflow.sql").read_text())
    (folder,) = workspace.runs()
    return SimpleNamespace(
        home=home,
        workspace=workspace,
        folder=folder,
        model="models:/kept@champion",
        moved=lambda text: text.replace(MADE_AT, str(home)),
    )


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def kept(request, tmp_path, monkeypatch):
    """A copy of what make_workspace.py left in a release, as the current workspace."""
    found = unpacked(request.param, tmp_path.resolve())
    monkeypatch.setenv("JEPAFLOW_WORKSPACE", str(found.workspace.path))
    return found


@pytest.fixture(scope="session")
def page():
    return (Path(__file__).parents[2] / "docs" / "reference.md").read_text()


@pytest.fixture(scope="session")
def succeeds():
    """Run a command in this process; returns what `--json` would print."""

    def run(*arguments):
        result = app(list(map(str, arguments)), exit_on_error=False)
        assert result.exit_code == 0, result.data
        return result.data

    return run
