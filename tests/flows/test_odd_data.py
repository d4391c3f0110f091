"""Small and odd data with awkward names, through a whole run."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jepaflow
from jepaflow.tasks.tracking.client import mlflow_client

TAG, ESCAPE = "<img src=x onerror=alert(1)>", "\x1b[2J"
NORTH, SOUTH = f"{TAG}?", f"$^${ESCAPE}!"


@pytest.mark.slow
def test_tiny_sites_a_lone_class_and_copies_get_a_verdict_and_names_stay_text(workspace, small, tmp_path, capfd):
    random = np.random.default_rng(0)
    files = [f"north/{name}/{index}.png" for name in (TAG, "=1+1") for index in range(24)]
    for name in [*files, "north/$\\frac$/alone.png", "south/1.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (8, 8), dtype=np.uint8)).save(tmp_path / name)
    (tmp_path / "south/2.png").write_bytes((tmp_path / "south/1.png").read_bytes())
    sites = {NORTH: {"source": tmp_path / "north"}, SOUTH: {"source": tmp_path / "south"}}
    sections = {"train": {"steps": 8}, "federation": {"sites": sites, "rounds": 2}}

    summary = jepaflow.run(small("odd", data={"source": None, "holdout": 0.1}, **sections))

    assert summary.status == "rejected"
    assert [(site["name"], site["rounds_accepted"]) for site in summary.sites] == [(NORTH, 2), (SOUTH, 2)]
    assert summary.sites[0]["samples"] < 64
    assert summary.sites[1]["samples"] == 1
    report = Path(summary.report).read_text()
    assert TAG not in report
    assert "&lt;img src=x" in report
    shown = capfd.readouterr().err
    assert ESCAPE not in shown
    assert r"\x1b[2J" in shown
    metrics = mlflow_client().get_run(summary.run_id).data.metrics
    assert len([key for key in metrics if key.startswith("sites/") and key.endswith("/loss")]) == 2
