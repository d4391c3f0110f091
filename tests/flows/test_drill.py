import pytest

import jepaflow
from jepaflow.cli.diagnose import diagnose
from jepaflow.cli.drill import drill
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.tracking.client import mlflow_client


@pytest.mark.slow
def test_the_drill_logs_its_score_and_registers_nothing(workspace):
    result, client = drill(runs=1).data, mlflow_client()
    assert result["confusion"] == {"lr_too_high": {"lr_too_high": 1}, "healthy": {"healthy": 1}}
    run_id = result["mlflow_run_id"]
    assert {"right_cause_first", "cure_rate", "delay/lr_too_high"} <= client.get_run(run_id).data.metrics.keys()
    assert "confusion.png" in [artifact.path for artifact in client.list_artifacts(run_id)]
    assert not client.search_model_versions(f"run_id = '{run_id}'")


@pytest.mark.slow
def test_a_run_whose_every_site_diverged_says_lr_too_high(workspace, small):
    summary = jepaflow.run(small("diverging", train={"lr": 100.0}))
    assert (summary.status, summary.model_uri, summary.faults[0]["cause"]) == ("aborted", None, "lr_too_high")
    result = diagnose(summary.run_id)
    assert result.data["faults"][0]["evidence"] == summary.faults[0]["evidence"]
    assert f"jepaflow run {summary.run_id} --set train.lr=0.00" in result.text


def test_bad_options_are_refused_before_anything_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("JEPAFLOW_WORKSPACE", str(tmp_path / "workspace"))
    with pytest.raises(InputError, match="--runs"):
        drill(runs=0)
    with pytest.raises(InputError, match="absent"):
        drill(data=(str(tmp_path / "absent"),))
