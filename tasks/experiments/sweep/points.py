"""Which configs a sweep compares. Everything that can be wrong with the request alone is raised here."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jepaflow.configs.federation import FederationConfig
from jepaflow.configs.loading import load_config
from jepaflow.configs.model import ON_FROZEN
from jepaflow.configs.schema import Config
from jepaflow.configs.search_space import parse_grid, point_overrides, read_search_space
from jepaflow.configs.support.errors import InputError

MAX_TRIALS = 10_000
DEFAULT_SAMPLES = 5
# These change no trial's result.
NOT_SWEEPABLE = ("name", "tracking", "registry", "schedule", "notify", "runner")
# A submission has its own.
BUILT_IN_ONLY = {
    f"train.{key}" for key in ("lr", "weight_decay", "momentum", "beta2", "warmup", "final_lr_ratio", "clip")
}


@dataclass(frozen=True)
class Point:
    """One config of a sweep. `settings` are what the grid and the search space gave it, by their own names."""

    settings: dict[str, Any]
    config: Config


def sweep_points(base: Config, grid: Sequence[str], space: str | None, trials: int | None, seeds: int) -> list[Point]:
    """Each combination of the grid, with each point of the search space. Equal configs count once."""
    for flag, count in (("--seeds", seeds), ("--trials", trials)):
        if count is not None and not 1 <= count <= MAX_TRIALS:
            raise InputError(f"{flag}: {count} is out of range. Give 1 to {MAX_TRIALS:,}.")
    if trials and not space:
        raise InputError("--trials: counts the points of a search space. Give --search-space FILE too.")
    axes = parse_grid(grid)
    samples: list[dict[str, Any]] = [{}]
    if space:
        searched = read_search_space(Path(space).expanduser())
        samples = searched.points(trials or len(searched.listed) or DEFAULT_SAMPLES)
    if (total := math.prod(map(len, axes.values())) * len(samples) * seeds) > MAX_TRIALS:
        raise InputError(f"The sweep has {total:,} trials, and at most {MAX_TRIALS:,} are allowed. Narrow it.")

    points: dict[str, Point] = {}
    for values, sample in itertools.product(itertools.product(*axes.values()), samples):
        cell = dict(zip(axes, values, strict=True))
        sampled = point_overrides(sample, load_config(base, cell).train.optimizer) if sample else {}
        if both := cell.keys() & sampled.keys():
            raise InputError(f"--grid {min(both)}: the search space sets it too. Keep one.")
        _check_keys([*cell, *sampled])
        config = load_config(base, cell | sampled)
        _check_config(config)
        points.setdefault(config.model_dump_json(), Point(cell | sample, config))
    found = list(points.values())
    unused = BUILT_IN_ONLY.intersection(varied(found))
    if unused and all(point.config.train.optimizer.endswith(".py") for point in found):
        raise InputError(f"{min(unused)}: a submission does not use it. Sweep train.hyperparameters.NAME.")
    return found


def with_one_thread(config: Config) -> Config:
    """Unless it says otherwise: cores go to more trials, whose clocks then do not depend on how many there are."""
    return load_config(config, {"train.threads": config.train.threads or 1})


def needs_rounds(points: Sequence[Point]) -> bool:
    """Whether the trials take the pipeline's own rounds. All do or none, so that their clocks can be compared."""

    def federation(config: FederationConfig) -> dict[str, Any]:
        return config.model_dump(exclude={"rounds", "workers", "deadline"})

    return any(
        federation(point.config.federation) != federation(FederationConfig())
        or point.config.inject
        or point.config.model.objective in ON_FROZEN
        or point.config.model.init != "scratch"
        or point.config.train.ranks > 1
        or any(key.startswith(("federation", "sharding.")) for key in point.settings)
        for point in points
    )


def varied(points: Sequence[Point]) -> list[str]:
    """The settings that tell the points apart."""
    first = points[0].settings
    return [key for key in first if any(point.settings[key] != first[key] for point in points)]


def label(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={spelled(value)}" for key, value in settings.items())


def spelled(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _check_keys(keys: Sequence[str]) -> None:
    for key in keys:
        if key == "seed":
            raise InputError("seed: a sweep varies it by itself. Use --seeds N.")
        if key.split(".")[0] in NOT_SWEEPABLE:
            raise InputError(f"{key}: changes no trial's result, so it cannot be swept. Use --set.")


def _check_config(config: Config) -> None:
    sites = config.federation.named.values()
    if config.data.source is None and not sites:
        raise InputError("data.source: is not set. Give the data with --data PATH.")
    if config.runner.kind == "remote" or (config.runner.kind == "ray" and any(site.node for site in sites)):
        raise InputError(
            "runner: a trial reads every site's data in one process, and these sites keep theirs. Sweep on data that "
            "this machine can read, and then run the best settings at the sites."
        )
    if down := [each.fault for each in config.inject if each.fault in ("crash", "hang")]:
        raise InputError(f"inject: a {down[0]} would end its whole trial. Inject it with `jepaflow run`.")
