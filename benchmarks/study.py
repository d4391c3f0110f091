"""Short federated runs on Fashion-MNIST, probed and saved one by one, so that a long study can be stopped and go on."""

import json
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fashion_probe import probe_accuracies
from harness import Trained

from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.objectives.base import Objective

Row = dict[str, Any]
EMBEDDING_BATCH = 500


def saved(study: str, name: str, compute: Callable[[], Row]) -> Row:
    """Results stay in the workspace's `benchmarks` folder; delete it to measure again."""
    path = Path(Workspace.current().path, "benchmarks", study, f"{name}.json")
    if not path.exists():
        row = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(row))
    return json.loads(path.read_text())


@torch.no_grad()
def probe(objective: Objective) -> Row:
    def embed(images: np.ndarray) -> np.ndarray:
        batches = (torch.tensor(images)[:, None] / 255).split(EMBEDDING_BATCH)
        return torch.cat([objective.eval().embedder()(batch)[0] for batch in batches]).numpy()

    return dict(zip(("labels_10000", "labels_100"), probe_accuracies(embed), strict=True))


def described(trained: Trained, *, probed: bool = True) -> Row:
    """The run's figures; its folder is then removed. The same weights are probed only once."""
    last, entries = trained.history[-1], [entry for record in trained.history for entry in record.entries]
    rejected = Counter(f"{entry.site}:{entry.rejection.reason}" for entry in entries if entry.rejection)
    row = {
        "weights_hash": last.weights_hash,
        "outcomes": Counter(record.outcome for record in trained.history[1:]),
        "asked": Counter(str(entry.site) for entry in entries),
        "rejected": rejected,
    }
    shutil.rmtree(trained.folder.path)
    return row | (saved("probes", last.weights_hash, lambda: probe(trained.objective)) if probed else {})
