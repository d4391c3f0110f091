import contextlib
import subprocess
import sys
import threading
import time
import uuid

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits

import jepaflow
from jepaflow.configs.loading import load_config
from jepaflow.configs.site import site_settings
from jepaflow.configs.support.workspace import Workspace
from jepaflow.configs.yaml_reader import dump_yaml
from jepaflow.tasks.federation.attempts import ask_site, ask_together, round_requests
from jepaflow.tasks.federation.planning import plan_run
from jepaflow.tasks.federation.rounds import close_round, open_journal
from jepaflow.tasks.federation.screening.screen import screen
from jepaflow.tasks.remote.coordinator import RemoteExecutor
from jepaflow.tasks.remote.keys import coordinator_key_path, create_key, peer_key_text, public_text
from jepaflow.tasks.remote.server import Server
from jepaflow.tasks.run.description import save_run
from jepaflow.tasks.run.executor import SiteFailure
from jepaflow.tasks.run.jobs import job_function
from jepaflow.tasks.run.journal import read_journal
from jepaflow.tasks.run.preparation import prepare_run

SMALL = {
    "data": {"source": None, "image_size": 8, "holdout": 0.4},
    "model": {"width": 16, "depth": 2, "projector": [16, 8], "sigreg_directions": 8},
    "views": {"rotate": 20},
    "train": {"steps": 16, "batch_size": 16, "threads": 1, "precision": "float32"}
    | {"optimizer": "adamw", "lr": 4e-3, "momentum": None, "weight_decay": 0.05},
    "sharding": {"shards": 2},
}

# Enough to pass the gate.
LEARNS = {
    "data.image_size": 16,
    "model": {"width": 24, "depth": 3, "projector": [64, 16]},
    "train.batch_size": 32,
    "train.steps": 480,
    "federation.rounds": 4,
}


class InThisProcess:
    """An executor without workers. Jobs take turns, since they seed a generator that threads share."""

    turn = threading.Lock()

    def call(self, job, request, reply, deadline, site=""):
        try:
            with self.turn:
                return job_function(job)(request, lambda: None)
        except Exception as error:
            raise SiteFailure("error", f"{type(error).__name__}: {error}") from error


class Study:
    """Two sites with digits in class folders, and a folder for a bucket. South has no 0, and three of a rare class.

    A third site, east, gets every third image. There are then all ten digits, which leave an encoder more to learn.
    """

    def __init__(self, folder, names=("north", "south")):
        self.folder, self.url = folder, f"file://{folder}/bucket"
        self.coordinator = create_key(coordinator_key_path())
        self.keys = {name: create_key(folder / f"{name}.key") for name in names}
        digits = load_digits()
        for place in range(len(digits.target)) if "east" in names else np.flatnonzero(digits.target < 4)[:600]:
            label = digits.target[place]
            site = "south" if place % 2 and label else "north"
            site = "east" if "east" in names and place % 3 == 0 else site
            name = "rare-illness" if site == "south" and place < 12 else f"digit-{label}"
            (folder / site / name).mkdir(parents=True, exist_ok=True)
            picture = Image.fromarray((digits.images[place] * 15).astype(np.uint8))
            picture.save(folder / site / name / f"patient-{place}.png")

    def site(self, name, **changes):
        return site_settings(self._site_config(name) | changes, self.folder)

    def _site_config(self, name):
        keys = {"coordinator": public_text(self.coordinator), "private_key": f"{name}.key"}
        return {"name": name, "store": self.url, "data": {"source": name}} | keys

    @contextlib.contextmanager
    def site_process(self, name, env=None, **changes):
        """`jepaflow site serve`, once it waits for requests."""
        (self.folder / f"{name}.yaml").write_text(dump_yaml(self._site_config(name) | changes))
        line, log = [sys.executable, "-P", "-m", "jepaflow", "site", "serve", f"{name}.yaml"], self.folder / "site.log"
        with log.open("w") as out, subprocess.Popen(line, cwd=self.folder, env=env, stderr=out) as process:
            try:
                while "is waiting for" not in log.read_text():
                    assert process.poll() is None, log.read_text()
                    time.sleep(0.1)
                yield process
            finally:
                process.terminate()

    @contextlib.contextmanager
    def serving(self, name, **changes):
        server = Server(self.site(name, **changes), self.keys[name], InThisProcess())
        thread = threading.Thread(target=server.serve)
        thread.start()
        try:
            yield server
        finally:
            server.stop()
            thread.join()

    def run(self, changes):
        return jepaflow.run(self.config(LEARNS | changes))

    def peers(self, name):
        return {peer: peer_key_text(key) for peer, key in self.keys.items() if peer != name}

    @contextlib.contextmanager
    def all_serving(self, changes=lambda name: {}):
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(self.serving(name, **changes(name))) for name in self.keys]

    def config(self, changes=None, *, remote=True):
        sites = {
            name: {"key": public_text(key)} if remote else {"source": str(self.folder / name)}
            for name, key in self.keys.items()
        }
        runner = {"store": self.url} if remote else {}
        tree = SMALL | {"extends": "digits", "federation": {"sites": sites, "rounds": 2}, "runner": runner}
        return load_config(tree, changes or {})

    @contextlib.contextmanager
    def opened(self, config):
        """A run, with its round 0."""
        remote = config.runner.kind == "remote"
        with (
            contextlib.closing(RemoteExecutor(config))
            if remote
            else contextlib.nullcontext(InThisProcess()) as executor
        ):
            folder = Workspace.current().run_folder(uuid.uuid4().hex)
            run = plan_run(config, prepare_run(config, executor))
            save_run(folder, run)
            open_journal(folder, run)
            yield folder, run, executor

    def round(self, folder, run, executor):
        history = read_journal(folder)
        requests, _ = round_requests(folder, run, history)
        names = [site.name for site in run.data.sites]
        config = run.config.federation

        def train_sites(requests):
            return [ask_site(executor, request, config, names[request.site]) for request in requests]

        replies = ask_together(train_sites, requests, config)
        return close_round(folder, run, screen(folder, run, history, replies), [], time.time())


def _study(tmp_path_factory, *names):
    folder, threads = tmp_path_factory.mktemp("study"), torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JEPAFLOW_WORKSPACE", str(folder / "workspace"))
        yield Study(folder, names)
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    yield from _study(tmp_path_factory, "north", "south")


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    yield from _study(tmp_path_factory, "north", "south", "east")
