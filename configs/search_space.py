"""What a sweep tries: AlgoPerf's `tuning_search_space.json`, or `--grid KEY=A,B`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.names import suggestion
from jepaflow.configs.yaml_reader import parse_yaml, read_yaml

MAX_DIMENSIONS = 200
RANGE_KEYS = ("min", "max", "scaling")

# What AlgoPerf's names mean to a built-in optimizer.
CONFIG_KEYS = {
    "learning_rate": "train.lr",
    "weight_decay": "train.weight_decay",
    "beta1": "train.momentum",
    "one_minus_beta1": "train.momentum",
    "beta2": "train.beta2",
    "one_minus_beta2": "train.beta2",
    "warmup_factor": "train.warmup",
    "end_factor": "train.final_lr_ratio",
    "grad_clip": "train.clip",
    "label_smoothing": "workload.label_smoothing",
    "dropout_rate": "workload.dropout",
}

Point = dict[str, Any]


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool

    def at(self, share: float) -> float:
        low, high = (math.log(self.low), math.log(self.high)) if self.log else (self.low, self.high)
        value = (1 - share) * low + share * high
        # Six digits keep tables readable, and hide the last bit, in which maths libraries differ.
        return min(max(float(f"{math.exp(value) if self.log else value:.6g}"), self.low), self.high)


@dataclass(frozen=True)
class Choice:
    options: tuple[Any, ...]

    def at(self, share: float) -> Any:
        return self.options[int(share * len(self.options))]


@dataclass(frozen=True)
class SearchSpace:
    """Either `dimensions` to sample, or `listed` points."""

    dimensions: dict[str, Range | Choice]
    listed: tuple[Point, ...] = ()

    def points(self, count: int) -> list[Point]:
        """The first points of one fixed sequence, so asking for more keeps the earlier ones. A list may have fewer."""
        if self.listed:
            return [dict(point) for point in self.listed[:count]]
        from scipy.stats import qmc

        # Halton's first axes cover their range best, so a fixed value is given none.
        free = [name for name, dimension in self.dimensions.items() if _varies(dimension)]
        shares = qmc.Halton(max(1, len(free)), scramble=True, seed=0).random(count).tolist()
        rows = [dict(zip(free, row, strict=False)) for row in shares]
        return [{name: each.at(row.get(name, 0.0)) for name, each in self.dimensions.items()} for row in rows]


def read_search_space(path: Path) -> SearchSpace:
    """JSON, or the same in YAML."""
    return parse_search_space(read_yaml(path), str(path))


def parse_search_space(tree: Any, origin: str) -> SearchSpace:
    if not tree or not isinstance(tree, dict | list):
        raise InputError(
            f'{origin}: a search space maps names to ranges, such as {{"learning_rate": {{"min": 1e-4, "max": 1e-2, '
            '"scaling": "log"}}, or is a list of points.'
        )
    if isinstance(tree, list):
        return SearchSpace({}, tuple(_point(each, tree[0], f"{origin}, point {n}") for n, each in enumerate(tree, 1)))
    if len(tree) > MAX_DIMENSIONS:
        raise InputError(f"{origin}: has {len(tree):,} names; at most {MAX_DIMENSIONS} can be searched.")
    return SearchSpace({name: _dimension(body, f"{origin}: {name}") for name, body in tree.items()})


def point_overrides(point: Point, optimizer: str) -> dict[str, Any]:
    """The point as dotted config keys. A name with a dot is one already; a submission is handed any other as it is."""
    overrides = {}
    for name, value in point.items():
        if "." in name:
            key = name
        elif optimizer.endswith(".py"):
            key = f"train.hyperparameters.{name}"
        elif name in CONFIG_KEYS:
            key = CONFIG_KEYS[name]
            value = 1 - value if name.startswith("one_minus_") and isinstance(value, int | float) else value
        else:
            raise InputError(
                f"search space: {name!r} means nothing to {optimizer}. Remove it, or use a dotted config key such as "
                f"train.lr. {suggestion(name, CONFIG_KEYS)}"
            )
        if key in overrides:
            raise InputError(f"search space: {name!r} and another name both set {key}. Keep one.")
        overrides[key] = value
    return overrides


def _varies(dimension: Range | Choice) -> bool:
    return len(dimension.options) > 1 if isinstance(dimension, Choice) else dimension.low < dimension.high


def _point(point: Any, first: Any, where: str) -> Point:
    if not point or not isinstance(point, dict):
        raise InputError(f'{where}: must map names to values, such as {{"learning_rate": 0.001}}.')
    if odd := sorted(set(point) ^ set(first)):
        raise InputError(f"{where}: differs from the first in {odd[0]!r}. Give every point the same names.")
    return point


def _dimension(body: Any, where: str) -> Range | Choice:
    if not isinstance(body, dict):
        raise InputError(f'{where}: must be a range, or a choice. For one fixed value: {{"feasible_points": [VALUE]}}.')
    if "feasible_points" in body:  # it wins over a range beside it, as in AlgoPerf
        options = body["feasible_points"]
        if not options or not isinstance(options, list):
            raise InputError(f"{where}: feasible_points must be a list of one value or more.")
        return Choice(tuple(options))
    for key in RANGE_KEYS:
        if key not in body:
            odd = next((other for other in body if other not in RANGE_KEYS), None)
            hint = f"{odd!r} is unknown. {suggestion(odd, [*RANGE_KEYS, 'feasible_points'])}" if odd else "Add it."
            raise InputError(f"{where}: has no {key!r}. {hint}")
    low, high, scaling = (body[key] for key in RANGE_KEYS)
    if scaling not in ("linear", "log"):
        raise InputError(f'{where}: scaling {scaling!r} is unknown. Use "linear" or "log".')
    for key, value in (("min", low), ("max", high)):
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
            raise InputError(f"{where}: {key} is {repr(value)[:80]}. Give a finite number, without quotes.")
    if low > high:
        raise InputError(f"{where}: min ({low}) is over max ({high}). Swap them.")
    if scaling == "log" and low <= 0:
        raise InputError(f'{where}: a log scale cannot reach {low}. Raise min over 0, or use "linear".')
    return Range(float(low), float(high), scaling == "log")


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
