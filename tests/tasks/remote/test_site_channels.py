"""Recordings with different channels, at sites whose files the coordinator never sees."""

import numpy as np


def test_the_model_takes_every_group_that_any_site_has_under_its_own_names(study, tmp_path):
    noise, sites = np.random.default_rng(0), {}
    for name, header, signals in (("north", "II,PLETH", {}), ("south", "chest,line", {"ecg": "chest", "abp": "line"})):
        (tmp_path / name).mkdir()
        for record in range(4):
            np.savetxt(tmp_path / name / f"{record}.csv", noise.normal(size=(500, 2)), "%.3f", ",", header=header)
        own = {"csv_rate": 25, "channels": signals or None}
        sites[name] = {"source": str(tmp_path / name), "kind": "signal", "signals": own}
    signals = {"channels": "auto", "incomplete": "keep", "stride": 1}
    config = study.config({"data": {"kind": "signal", "signals": signals}, "model.objective": "sensor_lejepa"})
    with (
        study.serving("north", data=sites["north"]),
        study.serving("south", data=sites["south"]),
        study.opened(config) as (folder, run, executor),
    ):
        assert run.data.spec.channels == ("ecg", "abp", "ppg")
        assert study.round(folder, run, executor).outcome == "applied"
