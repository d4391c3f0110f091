"""`jepaflow.run` and `jepaflow.fit`."""

import os
from collections.abc import Sequence
from typing import Any

from jepaflow.configs.loading import DEFAULT_PRESET, PRESETS, ConfigSource, Overrides, load_config, parse_overrides
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import Workspace
from jepaflow.flows.runtime import launch
from jepaflow.flows.runtime.torchrun import take_torchrun_role
from jepaflow.tasks.run.summary import Summary

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def run(
    config_or_preset: ConfigSource | None = None,
    *,
    data: Paths | None = None,
    set: Overrides = (),
    resume: str | None = None,
    if_changed: bool = False,
) -> Summary:
    """Train, verify and register, as `jepaflow run` does, and return the summary.

    `config_or_preset` is a preset's name, a YAML file, a mapping, or an earlier run whose config is used again. `set`
    maps dotted keys to values. A rejected or aborted run returns too: look at `.status`. Bad input raises InputError.
    With `if_changed`, the status is `skipped` where an earlier run had the same config, data and labels.
    """
    take_torchrun_role()
    if resume is None:
        return launch.start(resolve_config(config_or_preset, data, set), if_changed)
    if if_changed:
        raise InputError("--if-changed is for a new run. Leave out --resume.")
    if config_or_preset is not None or data or set:
        raise InputError(
            f"--resume keeps the run's config. To change it, start a new run: jepaflow run {resume} --set…"
        )
    return launch.resume(Workspace.current().find_run(resume))


def fit(model: str | os.PathLike[str], *, data: Paths | None = None, set: Overrides = ()) -> Summary:
    """Put new heads on a registered model's encoder, as `jepaflow fit` does, and return the summary.

    Without `data`, the model's own sources are read again. `set` maps dotted keys to values, such as `data.labels`.
    """
    return launch.start_fit(os.fspath(model), _source(data), parse_overrides(set))


def resolve_config(source: ConfigSource | None, data: Paths | None, overrides: Overrides) -> Config:
    if isinstance(source, str) and source not in PRESETS and not os.path.exists(source):  # noqa: PTH110 (takes any text)
        workspace = Workspace.current()
        if source == "last" or workspace.matching_runs(source):
            source = workspace.find_run(source).config
    changes = _source(data)
    # Data without a config means images: the demo's views and sizes suit only its digits.
    default = "images" if changes else DEFAULT_PRESET
    return load_config(default if source is None else source, [*changes, *parse_overrides(overrides)])


def _source(data: Paths | None) -> list[tuple[str, Any]]:
    paths = [data] if isinstance(data, str | os.PathLike) else list(data or ())
    return [("data.source", paths[0] if len(paths) == 1 else paths)] if paths else []
