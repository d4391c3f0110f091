"""From a preset, a file or a mapping, and the user's overrides, to a validated Config."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jepaflow.configs.explain import explain
from jepaflow.configs.paths import anchor_paths
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.names import suggestion
from jepaflow.configs.training import WORKLOADS
from jepaflow.configs.yaml_reader import dump_yaml, parse_yaml, read_yaml

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.yaml"))}
DEFAULT_PRESET = "digits"
BUILT_IN = WORKLOADS | PRESETS
HARDWARE_KEYS = {"device", "precision", "ranks", "threads"}

Tree = dict[str, Any]
ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config
Overrides = Mapping[str, Any] | Iterable[str | tuple[str, Any]]


def load_config(source: ConfigSource = DEFAULT_PRESET, overrides: Overrides = ()) -> Config:
    """`overrides` are KEY=VALUE strings with YAML values, or a mapping of dotted keys. Paths come back absolute."""
    here = Path.cwd()
    if isinstance(source, Config):
        tree, origin = source.model_dump(mode="json"), ""
    elif isinstance(source, Mapping):
        tree, origin = _extend(_plain(source), here, ()), ""
    else:
        path = _find(os.fspath(source), here)
        tree, origin = _read(path, ()), "" if path in BUILT_IN.values() else f"{os.fspath(source)}: "
    for key, value in parse_overrides(overrides):
        for part in reversed(key.split(".")):
            value = {part: value}
        tree = _changed(tree, _plain(value))
    try:
        return Config.model_validate(_anchor(tree, here))
    except ValidationError as error:
        raise InputError(origin + explain(error)) from None


def parse_overrides(overrides: Overrides) -> list[tuple[str, Any]]:
    items = (
        overrides.items()
        if isinstance(overrides, Mapping)
        else [overrides]
        if isinstance(overrides, str)
        else overrides
    )
    return [_split(item) if isinstance(item, str) else item for item in items]


def config_yaml(config: Config) -> str:
    return dump_yaml(config.model_dump(mode="json"))


def _split(override: str) -> tuple[str, Any]:
    key, equals, value = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {override}: write it as KEY=VALUE, such as train.lr=1e-3.")
    return key.strip(), parse_yaml(value, f"--set {key}")


def _find(name: str, folder: Path) -> Path:
    if name in BUILT_IN:
        return BUILT_IN[name]
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (Path's fails on an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (unlike Path's, this takes any text)
        raise InputError(f"{name}: is a folder, not a config. To train on it: jepaflow run images --data {name}")
    if not os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{name}: there is no such config file or preset. {suggestion(name, PRESETS)}")
    return path.resolve()


def _read(path: Path, children: tuple[Path, ...]) -> Tree:
    if path in children:
        raise InputError(f"{path}: extends itself, by way of {children[-1]}. Remove one `extends`.")
    tree = read_yaml(path)
    if not isinstance(tree, dict | None):
        raise InputError(f"{path}: a config is a mapping of keys to values, such as `extends: images`.")
    return _extend(tree or {}, path.parent, (*children, path))


def _extend(tree: Tree, folder: Path, children: tuple[Path, ...]) -> Tree:
    parent = tree.pop("extends", None)
    if not isinstance(parent, str | None):
        raise InputError(f"extends: {parent!r} must be one preset or file, such as `extends: images`.")
    return _changed({} if parent is None else _read(_find(parent, folder), children), _anchor(tree, folder))


def _changed(config: Tree, changes: Tree) -> Tree:
    """Sizes for a GPU belong together, and never override what the user chose."""
    keys = [(name, key) for name, section in changes.items() if isinstance(section, dict) for key in section]
    sizes = config["gpu"] if isinstance(config.get("gpu"), dict) else {}
    resized = any(
        f"{name}.{key}" in sizes or (name in ("model", "views", "train") and key not in HARDWARE_KEYS)
        for name, key in keys
    )
    return _merge(config | {"gpu": {}} if resized or "gpu" in changes else config, changes)


def _merge(base: Tree, changes: Tree) -> Tree:
    merged = dict(base)
    for key, value in changes.items():
        before = merged.get(key)
        merged[key] = _merge(before, value) if isinstance(before, dict) and isinstance(value, dict) else value
    return merged


def _plain(value: Any) -> Any:
    """A copy made of dicts, lists and strings, whatever Python callers passed."""
    if isinstance(value, Mapping):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _anchor(tree: Tree, folder: Path) -> Tree:
    """With absolute paths, and without the sections whose keys were all commented out."""
    anchor_paths(tree, folder)
    return {key: value for key, value in tree.items() if value is not None or key not in Config.model_fields}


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
