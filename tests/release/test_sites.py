"""What a remote site stored under each release still opens, and its model gives what it did."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import jepaflow
from jepaflow.configs.site import load_site
from jepaflow.models.frozen.store import frozen_description, frozen_weights
from jepaflow.tasks.data.at_site import PreparedSite
from jepaflow.tasks.remote.ledger import Line

ARCHIVES = sorted(Path(__file__).parent.glob("sites-*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def unpacked(request, tmp_path):
    with tarfile.open(request.param) as tar:
        tar.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture(params=["digits", "pulses"])
def home(request, unpacked, monkeypatch):
    monkeypatch.setenv("JEPAFLOW_WORKSPACE", str(unpacked / request.param / "workspace"))
    return unpacked / request.param


def test_its_config_log_data_and_frozen_model_open(home):
    site = load_site(home / "site.yaml")
    folder = home / "workspace" / "sites" / site.name
    lines = [Line.model_validate_json(line) for line in (folder / "orders.jsonl").read_text().splitlines()]
    assert {"prepare", "train", "deliver"} <= {line.job for line in lines if line.outcome == "done"}
    assert [PreparedSite.read(path).site.name for path in (folder / "prepared").iterdir()] == [site.name]
    stored = [bool(frozen_description(digest).features and frozen_weights(digest)) for digest in site.frozen_models]
    assert stored == [True] * (home.name == "digits")


def test_its_signed_model_gives_the_same_predictions_and_confidence(home):
    then = json.loads((home / "outputs.json").read_text())
    now = jepaflow.load(f"models:/{home.name}@champion").predict(next(home.glob("input.*")))
    assert {"confidence", "unfamiliar"} < set(then)
    for name, values in then.items():
        assert now[name].tolist() == (values if name == "label" else pytest.approx(np.array(values), abs=1e-3)), name
