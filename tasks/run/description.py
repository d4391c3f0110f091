"""What is fixed when a run starts, and stays so through every resume."""

import functools
from collections.abc import Mapping

import numpy as np
from safetensors.torch import load_file, save
from torch import Tensor

from jepaflow.configs.loading import config_yaml
from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.objectives.base import Objective
from jepaflow.models.objectives.registry import build_objective
from jepaflow.models.objectives.supervised import LabelSpec, Supervised
from jepaflow.tasks.data.cache.hashing import name_of
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.run.environment import Environment, sites_at_once

WEIGHTS = "start.safetensors"
SEEN = "seen.npy"


class StartingPoint(Value):
    """`model.init`, resolved once and copied into the run's folder, so that nothing later needs the source.

    `source` names a version, never an alias.
    """

    source: str

    def save(self, folder: RunFolder, weights: Mapping[str, Tensor], seen: np.ndarray | None) -> None:
        save_initial_weights(folder, weights)
        if seen is not None:
            np.save(folder.path / SEEN, seen)

    def seen(self, folder: RunFolder) -> np.ndarray | None:
        """The keys of the samples that these weights were trained on; None if only their hold-out rule tells."""
        return np.load(folder.path / SEEN) if (folder.path / SEEN).exists() else None


class Run(Value):
    """`active` are the sites that have training samples; `local_steps` is what each takes in a round.

    A fit is a run with no rounds. Its `preface` says why it stands in for a training, if it does.
    A run's fine-tuning stage is a run too, which learns `labels`.
    """

    format: int = 1
    started: float
    config: Config
    data: PreparedData
    environment: Environment
    active: tuple[int, ...]
    local_steps: int
    parameters: int
    starting_point: StartingPoint | None = None
    preface: str | None = None
    labels: tuple[LabelSpec, ...] = ()

    @property
    def is_fit(self) -> bool:
        return self.local_steps == 0

    @property
    def sites_a_round(self) -> int:
        return self.config.federation.drawn(len(self.active))

    @property
    def workers(self) -> int:
        return min(self.sites_a_round, self.config.federation.workers or sites_at_once(self.environment))

    def samples_a_round(self, site: int) -> int:
        return self.local_steps * max(2, min(self.config.train.batch_size, self.data.sites[site].train.count))

    def untrained(self) -> Objective:
        objective = build_objective(self.config, self.data.spec)
        return Supervised(objective, self.labels, self.config.views) if self.labels else objective


def finetuning_folder(folder: RunFolder) -> RunFolder:
    """With an id of its own, under which remote sites keep their state."""
    return RunFolder(folder.path / "finetuning" / name_of(folder.id, "finetuning"))


def save_run(folder: RunFolder, run: Run) -> None:
    folder.path.mkdir(parents=True, exist_ok=True)
    write_atomically(folder.config, config_yaml(run.config))
    write_atomically(folder.start, run.model_dump_json(indent=1))


@functools.lru_cache(maxsize=4)
def load_run(folder: RunFolder) -> Run:
    return Run.read(folder.start)


def save_initial_weights(folder: RunFolder, weights: Mapping[str, Tensor]) -> None:
    folder.path.mkdir(parents=True, exist_ok=True)
    write_atomically(folder.path / WEIGHTS, save(dict(weights)))


def load_initial_weights(folder: RunFolder, run: Run) -> dict[str, Tensor]:
    """Those of a warm start, or with a fitted adapter; otherwise as the seed draws them."""
    saved = run.starting_point or (folder.path / WEIGHTS).exists()
    return load_file(folder.path / WEIGHTS) if saved else run.untrained().weights()
