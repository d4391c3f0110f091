import json
import time

import pytest

from jepaflow.configs.loading import config_yaml
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.cleanup.skipping import record_skip


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("JEPAFLOW_WORKSPACE", str(tmp_path / "workspace"))
    return Workspace.current()


@pytest.fixture
def past_run(workspace):
    """The folder of a run that ended so; one without a status was killed."""

    def make(config, status, data=None, run_id=None, **fields):
        summary = record_skip(config, Exception("Why."), workspace, time.time())
        folder = workspace.run_folder(run_id or summary.run_id)
        workspace.run_folder(summary.run_id).path.rename(folder.path)
        folder.config.write_text(config_yaml(config))
        folder.start.write_text(
            json.dumps({"config": config.model_dump(mode="json"), "data": data and data.model_dump()})
        )
        folder.summary.unlink()
        if status:
            folder.summary.write_text(summary.model_copy(update={"status": status, **fields}).model_dump_json())
        time.sleep(0.02)  # runs are ordered by their files' times
        return folder

    return make
