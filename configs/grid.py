"""`--grid KEY=A,B`: the values that a sweep tries for each key."""

from collections.abc import Iterable
from typing import Any

from jepaflow.configs.errors import InputError
from jepaflow.configs.yaml_reader import parse_yaml


def parse_grid(axes: Iterable[str]) -> dict[str, list[Any]]:
    """The values are the inside of a YAML list, so `views.crop=[0.2,1],[0.5,1]` has two."""
    grid: dict[str, list[Any]] = {}
    for axis in axes:
        key, _, text = (part.strip() for part in axis.partition("="))
        values = parse_yaml(f"[{text}]", f"--grid {key}") if key else None
        if not values or not isinstance(values, list):
            raise InputError(f"--grid {axis}: write it as KEY=A,B, such as train.lr=1e-3,3e-3.")
        if key in grid:
            raise InputError(f"--grid {key}: is given twice. Put all of its values in one --grid.")
        grid[key] = values
    return grid
