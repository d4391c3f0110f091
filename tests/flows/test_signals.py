"""The preset `signals` on real recordings, at two sites that hold different channels."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jepaflow
from jepaflow.cli.export import export

SMALL = {
    "data.signals": {"csv_rate": 50, "rate": 25, "stride": 8},
    "data.holdout": 0.4,
    "model": {"width": 64, "depth": 4, "projector": [64, 16]},
    "train": {"steps": 480, "lr": 8e-3, "threads": 1},
    "federation.rounds": 8,
    "verification.every": 8,
}


@pytest.mark.slow
def test_sites_with_different_channels_train_one_model_that_embeds_what_is_there(workspace, shared_data, tmp_path):
    north, south = tmp_path / "north", tmp_path / "south"
    north.mkdir(), south.mkdir()
    records = sorted(shared_data.glob("wrist-ppg/*.csv.gz"))
    for path in records[:24]:
        (north / path.name).write_bytes(path.read_bytes())
    for path in records[24:32]:
        pd.read_csv(path, usecols=["ppg1", "ppg2"]).to_csv(south / path.stem, index=False)
    labels = {"path": shared_data / "wrist-ppg/*_bpm.csv", "span": ["start", "end"]}
    sites = {folder.name: {"source": folder, "labels": labels} for folder in (north, south)}

    summary = jepaflow.run("signals", set=SMALL | {"federation.sites": sites})

    assert summary.status == "promoted", summary.reason
    assert [site["rounds_accepted"] for site in summary.sites] == [8, 8]
    assert "south: Channels for acc: none" in Path(summary.report).read_text()
    model, with_motion, without = jepaflow.load(summary.model_uri), min(north.iterdir()), min(south.iterdir())
    everything, pulse = model.embed(without), model.embed(without, signal="ppg")
    spectral = SMALL["model"]["width"]
    own = pulse.shape[1] - spectral
    np.testing.assert_allclose(np.hstack([everything[:, :own], everything[:, -spectral:]]), pulse, atol=1e-5)
    assert not everything[:, own : 2 * own].any()

    for ending in ("onnx", "safetensors"):  # each is checked against the live model
        export(summary.model_uri, out=tmp_path / f"model.{ending}")
    registered, exported = (
        model.predict(with_motion),
        jepaflow.load(tmp_path / "model.safetensors").predict(with_motion),
    )
    np.testing.assert_allclose(exported["value"], registered["value"], rtol=1e-3)
    assert "marked" in exported
