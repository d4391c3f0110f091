"""Labels as columns of numbers: a quantity is one column, and a class label has one for each class."""

from collections.abc import Sequence

import numpy as np

from jepaflow.configs.evaluation import SpectralConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.prepared import Target

# A class is a column of every scatter matrix. This admits ImageNet's, and keeps out a column of names.
MAX_CLASSES = 1000


def chosen_targets(targets: Sequence[Target], config: SpectralConfig) -> list[Target]:
    """The labels that `spectral.attributes` asks for. Call it before training to refuse a wrong name early."""
    names = [target.name for target in targets]
    for name in config.attributes or ():
        if name not in names:
            choice = f"Choose from {', '.join(names)}" if names else "The data has no labels: remove the key"
            raise InputError(f"spectral.attributes: there is no label {name!r}. {choice}.")
    return [target for target in targets if config.attributes is None or target.name in config.attributes]


def measured_targets(targets: Sequence[Target], config: SpectralConfig) -> list[Target]:
    return [target for target in chosen_targets(targets, config) if len(target.classes) <= MAX_CLASSES]


def column_names(target: Target) -> list[str]:
    if target.kind == "regression":
        return [target.name]
    return [f"{target.name}={name}" for name in target.classes]


def label_traits(target: Target, values: np.ndarray) -> np.ndarray:
    """What a label's moments tell samples apart by: whether they have it, and its class."""
    return np.where(np.isfinite(values), values if target.classes else 0, -1)


def columns(target: Target, values: np.ndarray) -> np.ndarray:
    """[N] label values → [N, columns], with zeros where the label is missing."""
    if target.kind == "regression":
        return np.where(np.isfinite(values), values, 0)[:, None]
    return (values[:, None] == np.arange(len(target.classes))).astype(np.float64)
