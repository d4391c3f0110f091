"""Objectives by name."""

import torch

from jepaflow.configs.names import resolve
from jepaflow.configs.schema import Config
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective
from jepaflow.models.seeding import seed_for

OBJECTIVES = {
    "lejepa": "jepaflow.models.objectives.lejepa:LeJepa",
    "ijepa": "jepaflow.models.objectives.ijepa:IJepa",
}


def build_objective(config: Config, spec: InputSpec) -> Objective:
    """The untrained objective: the same weights for the same seed, wherever it is built."""
    build = resolve(config.model.objective, OBJECTIVES, "model.objective")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed_for(config.seed, "weights"))
        return build(config, spec)
