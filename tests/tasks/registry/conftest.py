"""Whole runs in this process, stage by stage, against a real MLflow store."""

import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.evaluation.candidate import candidate_of
from jepaflow.tasks.evaluation.evaluate import evaluation_requests, merge_evaluation
from jepaflow.tasks.evaluation.frozen_features import prepare_frozen
from jepaflow.tasks.evaluation.probes import run_probes
from jepaflow.tasks.evaluation.site import evaluate_site
from jepaflow.tasks.federation.attempts import round_requests
from jepaflow.tasks.federation.rounds import close_round, open_journal
from jepaflow.tasks.federation.screening.screen import screen
from jepaflow.tasks.federation.site import train_site
from jepaflow.tasks.registry.initial_weights import resolve_init
from jepaflow.tasks.registry.opening import open_folder
from jepaflow.tasks.registry.promotion import register
from jepaflow.tasks.run.description import load_run
from jepaflow.tasks.run.executor import InProcess
from jepaflow.tasks.run.journal import read_journal
from jepaflow.tasks.verification.gate import run_gate

DIGITS = {
    "data": {"image_size": 16, "holdout": 0.2},
    "views": {"crop": [0.6, 1.0], "flip": False, "rotate": 20, "shift": 0.05, "gamma": 0.5, "brightness": 0.2},
    "model": {"width": 32, "depth": 3, "pooling": "flatten", "projector": [64, 16], "sigreg_weight": 0.02},
    "train": {"steps": 1, "batch_size": 64, "lr": 8e-3, "threads": 1, "device": "cpu", "precision": "float32"},
    "federation": {"rounds": 1},
}


class Trained:
    def __init__(self, config):
        init = resolve_init(config)
        data = prepare_data(init.config, Workspace.current().cache, spec=init.spec)
        self.folder = folder = open_folder(init, data)
        self.run = run = load_run(folder)
        prepare_frozen(folder, run, InProcess())
        history = [open_journal(folder, run)]
        replies = [train_site(request, lambda: None) for request in round_requests(folder, run, history)[0]]
        self.last = close_round(folder, run, screen(folder, run, history, replies), [], time.time())
        self.first, self.candidate = read_journal(folder)[0], candidate_of(folder, run, self.last)
        self.probing = run_probes(self.candidate, run.data)

    def checks(self):
        def evaluate(candidate):
            requests = evaluation_requests(candidate, self.run.data, 999, 1, str(self.folder.scratch))
            sums = [evaluate_site(request, lambda: None) for request in requests]
            return merge_evaluation(candidate, self.run.data, sums, str(self.folder.scratch))

        measured = evaluate(self.candidate), evaluate(self.candidate.untrained())
        return {
            check.name: check for check in run_gate(self.folder, *measured, self.probing.gain, [], InProcess()).checks
        }

    def register(self, *, promote=True, beaten=False, executor=None):
        """Most models here have barely trained. Unless `beaten`, they are registered as if no baseline were better."""
        probing = self.probing if beaten else replace(self.probing, beaten=None)
        config = load_config(self.run.config, {"registry.promote": promote})
        run = self.run.model_copy(update={"config": config})
        return register(self.folder, run, self.last, executor or InProcess(), probing)


@pytest.fixture(scope="session")
def registry_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("registry")


@pytest.fixture(scope="module")
def lab(registry_folder):
    """`train` runs one round of a small model, by default on the digits; `changes` are dotted config keys."""
    digits, threads = load_digits(), torch.get_num_threads()
    images = (digits.images * 255 / 16).round().astype(np.uint8)

    def config(name, changes=None, count=None):
        source = registry_folder / f"digits-{count}.npz"
        if not source.exists():
            np.savez(source, images=images[:count], labels=digits.target[:count])
        return load_config({"name": name, **DIGITS}, {"data.source": source, **(changes or {})})

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JEPAFLOW_WORKSPACE", str(registry_folder / "workspace"))
        yield SimpleNamespace(
            config=config,
            train=lambda *how, **size: Trained(config(*how, **size)),
            here=InProcess(),
            images=images,
            labels=digits.target,
        )
    torch.set_num_threads(threads)
