import json
from pathlib import Path

import pytest

from jepaflow.cli.check import check
from jepaflow.tasks.tracking.client import mlflow_client

LION = (Path(__file__).parents[2] / "docs" / "examples" / "lion.py").read_text()


@pytest.mark.slow
def test_a_dying_cell_stops_no_other_and_the_matrix_reaches_mlflow(workspace, tmp_path):
    (tmp_path / "lion.py").write_text(LION)
    (tmp_path / "dying.py").write_text("import os\nos._exit(1)")
    (tmp_path / "markup.py").write_text("raise ValueError('<script>')")
    result = check(submission=(str(tmp_path), "adamw"), workload=("lejepa", "spectral", "cross_jepa"), data=("digits",))
    assert (result.exit_code, result.data["passed"]) == (3, False)
    found = [cell["cause"] or cell["result"] for cell in result.data["cells"]]
    assert found == ["crash", "pass", "import", "pass", "crash", "unsupported", "import", "pass", *["unsupported"] * 4]
    assert result.data["cells"][1]["metrics"]["validation/probe_accuracy"] > 0.6

    client, run_id = mlflow_client(), result.data["mlflow_run_id"]
    metrics = client.get_run(run_id).data.metrics
    assert (metrics["cells/fail"], metrics["passed/spectral/adamw"]) == (4, 1)
    folder = Path(client.download_artifacts(run_id, "", str(tmp_path)))
    assert "ValueError: &lt;script&gt; (markup.py, line 1)" in (folder / "matrix.html").read_text()
    assert len(json.loads((folder / "matrix.json").read_text())["cells"]) == 12
    assert not client.search_model_versions(f"run_id = '{run_id}'")
