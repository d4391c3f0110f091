import time
from pathlib import Path

import pytest
import torch

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.federation.attempts import round_requests
from jepaflow.tasks.federation.injection import collude
from jepaflow.tasks.federation.planning import plan_run
from jepaflow.tasks.federation.rounds import close_round, open_journal
from jepaflow.tasks.federation.screening.screen import screen
from jepaflow.tasks.federation.site import train_site
from jepaflow.tasks.run.description import save_run
from jepaflow.tasks.sharding.store import Store

SMALL = {
    "data.image_size": 8,
    "model.width": 32,
    "model.depth": 2,
    "model.projector": [32, 8],
    "model.sigreg_directions": 16,
    "model.sigreg_weight": 0.05,
    "train.batch_size": 32,
    "views.rotate": 20,
    "train.optimizer": "adamw",
    "train.momentum": None,
    "train.weight_decay": 0.05,
    "train.lr": 4e-3,
    "train.threads": 1,
    "train.device": "cpu",
    "train.precision": "float32",
    "sharding.shards": 2,
}


class SmallFederation:
    """Real rounds in this process, a step at a time."""

    def __init__(self, path, config, data):
        self.folder, self.run = RunFolder(path), plan_run(config, data)
        save_run(self.folder, self.run)
        self.store = Store(str(self.folder.store))
        self.history = [open_journal(self.folder, self.run)]

    def replies(self):
        requests, resting = round_requests(self.folder, self.run, self.history)
        replies = [*resting, *(train_site(request, lambda: None) for request in requests)]
        return collude(self.folder, self.run, self.history, replies)

    def screen(self, replies):
        return screen(self.folder, self.run, self.history, replies)

    def close(self, entries):
        self.history.append(close_round(self.folder, self.run, entries, [], time.time()))

    def train(self, rounds=None):
        last = rounds or self.run.config.federation.rounds
        while len(self.history) <= last and self.history[-1].outcome != "stopped":
            self.close(self.screen(self.replies()))
        return self

    @property
    def rejections(self):
        entries = ((record.round, entry) for record in self.history for entry in record.entries)
        return {(number, entry.site): entry.rejection.reason for number, entry in entries if entry.rejection}


@pytest.fixture(scope="session")
def small_federation(tmp_path_factory):
    """Opens a run of a very small model on the digits; `changes` are dotted config keys."""
    cache, threads = tmp_path_factory.mktemp("cache"), torch.get_num_threads()

    def opened(changes=None, *, sites=3, rounds=3, steps=6, inject=(), preset="digits"):
        size = {"federation.sites": sites, "federation.rounds": rounds, "train.steps": sites * rounds * steps}
        config = load_config(preset, SMALL | size | {"inject": list(inject)} | (changes or {}))
        path = tmp_path_factory.mktemp("workspace") / "runs" / "0123456789abcdef"
        return SmallFederation(path, config, prepare_data(config, cache))

    yield opened
    torch.set_num_threads(threads)


@pytest.fixture
def submission(tmp_path):
    """Writes `experiments/algoperf/adamw.py` with some of its text replaced, and gives the new file's path."""

    def written(changes=None, name="changed.py"):
        text = (Path(__file__).parent / "experiments" / "algoperf" / "adamw.py").read_text()
        for old, new in (changes or {}).items():
            assert old in text
            text = text.replace(old, new)
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return written
