"""Each site learns what it gained, and gets its model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jepaflow
from jepaflow.configs.support.workspace import Workspace
from jepaflow.serving.following import Follower
from jepaflow.tasks.tracking.client import mlflow_client

pytestmark = pytest.mark.slow
NAME = "digits v1.2"


def few_at_east(name):
    return {"data": {"source": "east", "labels": "east.csv"}} if name == "east" else {}


@pytest.fixture(scope="module")
def delivered(three):
    """East has 14 labels, and so names no class. They are of three digits only."""
    files = [path for digit in range(3) for path in sorted((three.folder / "east" / f"digit-{digit}").iterdir())[:5]][
        1:
    ]
    rows = [f"{path.parent.name}/{path.name},{path.parent.name}" for path in files]
    (three.folder / "east.csv").write_text("\n".join(["name,label", *rows]))
    with three.all_serving(few_at_east):
        return three.run({"name": NAME, "federation.alone": True})


@pytest.fixture
def at_east(delivered, tmp_path, monkeypatch):
    """A workspace that holds only what east keeps."""
    shutil.copytree(Workspace.current().path / "sites" / "east", tmp_path / "workspace" / "sites" / "east")
    monkeypatch.setenv("JEPAFLOW_WORKSPACE", str(tmp_path / "workspace"))
    return next((tmp_path / "workspace" / "sites" / "east" / "models").iterdir()) / "1"


def test_each_site_uses_the_best_of_three_and_tells_only_whole_cells(delivered):
    assert delivered.status == "promoted", delivered.reason
    north, south, east = delivered.sites
    for site in delivered.sites:
        head_start = 0.1 * (site is east and site["uses"] == "personal")
        assert site["scores"][site["uses"]] + head_start >= max(site["scores"].values())
        assert all(low <= site["scores"][model] <= high for model, (low, high) in site["intervals"].items())
    assert list(north["by_class"]["shared"]) == [f"digit-{digit}" for digit in range(10)]
    assert "rare-illness" not in json.dumps(delivered.model_dump()) and south["by_class"]["alone"]
    assert (east["n"], east["by_class"]["shared"]) == (14, {})
    metrics = mlflow_client().get_run(delivered.run_id).data.metrics
    assert metrics["sites/north/score/alone"] == pytest.approx(north["scores"]["alone"])
    assert "What each site gained" in Path(delivered.report).read_text()


def test_at_a_site_its_model_works_by_name_and_knows_the_classes_of_the_others(three, at_east, tmp_path):
    uri, source = f"models:/{NAME}@champion", three.folder / "east"
    found = jepaflow.load(uri).predict(source)
    truth = np.array([name.partition("/")[0] for name in found["names"]])
    assert (found["label"] == truth).mean() > 0.8
    assert Follower(uri, None).current().uri == f"models:/{NAME}/1"
    assert len(jepaflow.suggest(uri, source, count=5, out=tmp_path / "next.csv")["suggestions"]) == 5
    assert "digit-2" in (at_east / "report.html").read_text()
    with pytest.raises(jepaflow.InputError, match="Its versions: 1"):
        jepaflow.load(f"models:/{NAME}/2")


def test_an_altered_copy_is_refused(at_east):
    (at_east / "card.json").write_text((at_east / "card.json").read_text().replace("digit-1", "digit-7"))
    with pytest.raises(jepaflow.IntegrityError, match="signature"):
        jepaflow.load(f"models:/{NAME}@champion")


def test_a_site_hears_of_a_rejection_and_keeps_its_champion(three, delivered, capsys):
    with three.all_serving(few_at_east):
        summary = jepaflow.run(three.config({"name": NAME, "train.lr": 0}))
    assert not summary.passed and f"of {NAME} was {summary.status}" in capsys.readouterr().err
    assert [path.read_text() for path in Workspace.current().path.glob("sites/*/models/*/champion")] == ["1"] * 3
