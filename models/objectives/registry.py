"""Objectives by name, or a user's own."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.names import resolve
from jepaflow.configs.support.own_code import import_own, is_own, short_name
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective
from jepaflow.models.seeding import seed_for

OBJECTIVES = {
    "lejepa": "jepaflow.models.objectives.lejepa:LeJepa",
    "ijepa": "jepaflow.models.objectives.ijepa:IJepa",
    "adapt": "jepaflow.models.objectives.adapt:Adapt",
    "distill": "jepaflow.models.objectives.distill:Distill",
    "spectral": "jepaflow.models.objectives.spectral:Spectral",
    "signal_jepa": "jepaflow.models.objectives.signal_jepa:SignalJepa",
    "cross_jepa": "jepaflow.models.objectives.cross_jepa:CrossJepa",
    "lagged_jepa": "jepaflow.models.objectives.lagged_jepa:LaggedJepa",
    "cross_contrastive": "jepaflow.models.objectives.cross_contrastive:CrossContrastive",
    "cross_lejepa": "jepaflow.models.objectives.cross_lejepa:CrossLeJepa",
    "sensor_lejepa": "jepaflow.models.objectives.sensor_lejepa:SensorLeJepa",
}
# Layers draw their first weights from a generator that all threads share.
_BUILDING = threading.Lock()


def objective_class(config: Config) -> type[Objective]:
    if is_own(config.model.objective):
        return own_objective(config.model.objective)
    return resolve(config.model.objective, OBJECTIVES, "model.objective")


def build_objective(config: Config, spec: InputSpec) -> Objective:
    """The untrained objective: the same weights for the same seed, wherever it is built."""
    build = objective_class(config)
    if build.input_kind != spec.kind:
        fitting = [name for name in OBJECTIVES if resolve(name, OBJECTIVES, "model.objective").input_kind == spec.kind]
        raise InputError(
            f"model.objective: {config.model.objective} learns from {build.input_kind}s, and the data is {spec.kind}s. "
            f"Choose from: {', '.join(fitting)}; or start from the preset `images` for images, `signals` for signals."
        )
    with drawing_weights(config.seed):
        return build(config, spec)


@contextlib.contextmanager
def drawing_weights(seed: int) -> Iterator[None]:
    with _BUILDING, torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed_for(seed, "weights"))
        yield


KEY = "model.objective"
NEEDED = ("forward", "views", "embedders")


def own_objective(name: str) -> type[Objective]:
    """Checked now, since `views` and `embedders` may first be called long after training starts."""
    found = import_own(name, KEY)
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise InputError(f"{KEY}: {short_name(name)} must be a subclass of jepaflow.extend.Objective.")
    if lacking := [method for method in NEEDED if getattr(found, method) is getattr(Objective, method)]:
        raise InputError(f"{KEY}: {short_name(name)} must define {' and '.join(lacking)}.")
    return found
