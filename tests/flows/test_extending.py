"""The example in docs/extending.md, as a user would run it."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import jepaflow
from jepaflow.tasks.run.journal import read_journal
from jepaflow.tasks.sharding.store import Store

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"
IMAGES = np.random.default_rng(0).random((5, 1, 16, 16), np.float32)


@pytest.mark.slow
def test_a_users_three_parts_run_through_the_pipeline_and_the_model_outlives_their_file(workspace, tmp_path):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL))
    (tmp_path / "mine.py").write_text(blocks["python"])
    (tmp_path / "mine.yaml").write_text(blocks["yaml"])

    summary = jepaflow.run(tmp_path / "mine.yaml")
    assert summary.status == "promoted"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.py", "mine.yaml"]

    folder = workspace.find_run(summary.run_id)
    store, (*_, before, last) = Store(str(folder.store)), read_journal(folder)
    name = "backbone.encoder.network.0.weight"
    sent = torch.stack([store.get(str(entry.reply.update)).tensors[f"delta.{name}"] for entry in last.entries])
    assert len({entry.samples for entry in last.entries}) == 2  # or FedAvg would give the same
    step = store.get(last.result).tensors[name] - store.get(before.result).tensors[name]
    torch.testing.assert_close(step, sent.mean(0))

    (tmp_path / "mine.py").unlink()
    assert jepaflow.load("models:/mine@champion").embed(IMAGES).shape == (5, 2 * 2 * 64)
