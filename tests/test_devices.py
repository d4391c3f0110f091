"""The GPU's code paths, on the device in stand_in/."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

TESTS = Path(__file__).parent
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.accelerator.is_available(), reason="the other tests run on this machine's own GPU"),
]


def on_stand_in(*arguments, **options):
    path = os.pathsep.join(filter(None, [str(TESTS / "stand_in"), os.environ.get("PYTHONPATH")]))
    line, env = [sys.executable, "-P", "-m", *map(str, arguments)], os.environ | {"PYTHONPATH": path}
    done = subprocess.run(line, env=env, stdout=subprocess.PIPE, text=True, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_every_objective_and_optimizer_runs_on_it():
    files = TESTS / "models/objectives", TESTS / "tasks/training/test_device.py"
    assert "skipped" not in on_stand_in("pytest", "-q", "-m", "device", *files)


def test_a_whole_flow_runs_on_it_and_its_model_answers_as_on_the_cpu(tmp_path):
    config = {
        "extends": "digits",
        "model": {"width": 32, "projector": [64, 16]},
        "train": {"steps": 480, "lr": 8e-3, "threads": 1},
        "federation": {"sites": 2, "rounds": 4},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    summary = json.loads(on_stand_in("jepaflow", "run", "config.yaml", "--json", cwd=tmp_path))
    assert summary["status"] == "promoted"
    assert json.loads(Path(summary["run_dir"], "run.json").read_text())["environment"]["device"] == "standin"
    np.save(tmp_path / "images.npy", np.random.default_rng(0).integers(0, 256, (5, 8, 8), np.uint8))
    model = summary["model_uri"], "images.npy"
    on_stand_in("jepaflow", "predict", *model, "--out", "labels.csv", cwd=tmp_path)
    for device in ("auto", "cpu"):
        on_stand_in("jepaflow", "embed", *model, "--out", f"{device}.npz", "--device", device, cwd=tmp_path)
    there, here = (np.load(tmp_path / f"{device}.npz")["embeddings"] for device in ("auto", "cpu"))
    np.testing.assert_allclose(there, here, atol=1e-4)
