"""Finding a workload by its name or its file."""

import os
from pathlib import Path

from jepaflow.configs.errors import InputError
from jepaflow.configs.loading import PRESETS, Overrides, load_config, parse_overrides
from jepaflow.configs.names import suggestion
from jepaflow.configs.schema import Config
from jepaflow.configs.workload import WORKLOADS

__all__ = ["WORKLOADS", "load_workload"]


def load_workload(name: str, overrides: Overrides = ()) -> Config:
    """A built-in workload, any config, or a `.py` file whose network takes the place of `mnist`'s."""
    if name.endswith(".py"):
        if not os.path.isfile(os.path.expanduser(name)):  # noqa: PTH111, PTH113 (these take any text)
            raise InputError(f"{name}: there is no such workload file.")
        own = {"name": Path(name).stem, "workload.network": name, "workload.target": None}
        return load_config(WORKLOADS["mnist"], [*own.items(), *parse_overrides(overrides)])
    if name not in WORKLOADS and name not in PRESETS and not Path(name).suffix:
        raise InputError(f"{name}: there is no such workload. {suggestion(name, WORKLOADS)}")
    return load_config(WORKLOADS.get(name, name), overrides)
