"""jepaflow is upgraded in the middle of a run."""

import subprocess
import sys

import pytest

from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.run.journal import read_journal, record_path

pytestmark = pytest.mark.slow


def test_a_run_that_release_0_1_0_began_is_resumed_and_promoted(released, command, eventually, processes_of, tmp_path):
    workspace = Workspace(tmp_path / "workspace")
    line = [sys.executable, "-P", "-m", "jepaflow", "run", "--set", "train.steps=960", "--set", "federation.rounds=8"]
    with subprocess.Popen(line, env=released) as process:
        try:
            (folder,) = eventually(workspace.runs)
            eventually(record_path(folder, 3).exists)
        finally:
            process.kill()
    eventually(lambda: not processes_of("JEPAFLOW_WORKSPACE", workspace.path))
    begun = read_journal(folder)
    assert len(begun) < 9

    upgraded = {name: value for name, value in released.items() if name != "PYTHONPATH"}
    code, summary = command("run", "--resume", "last", env=upgraded)
    assert (code, summary["status"], summary["run_id"]) == (0, "promoted", folder.id)
    assert read_journal(folder)[: len(begun)] == begun
    assert [site["rounds_accepted"] for site in summary["sites"]] == [8] * 4
    assert command("audit", "last", env=upgraded)[0] == 0
