"""Which of a config's values are paths, and making them absolute."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jepaflow.configs.data import LABEL_WORDS, is_url
from jepaflow.configs.support.own_code import OWN_CODE_KEYS, anchored

BUILT_IN_SOURCES = ("digits", "fashion-mnist")
URI = re.compile(r"[a-z][a-z0-9+-]+:/")
Anchor = Callable[[str, Path], str]


def _path(value: str, folder: Path) -> str:
    return os.path.normpath(folder / os.path.expanduser(value))  # noqa: PTH111 (Path's fails on an unknown user)


def _unless(words: tuple[str, ...]) -> Anchor:
    return lambda value, folder: value if value in words or is_url(value) else _path(value, folder)


def _python_file(value: str, folder: Path) -> str:
    return _path(value, folder) if value.endswith(".py") else value


def _starting_point(value: str, folder: Path) -> str:
    if value.startswith("hf:"):  # a hub's name has a slash too, so a folder must look like one
        return f"hf:{_path(value[3:], folder)}" if value[3:].startswith((".", "~")) else value
    return value if value in ("scratch", "champion") or URI.match(value) else _path(value, folder)


_SOURCE: dict[str, Anchor] = {
    "source": _unless(BUILT_IN_SOURCES),
    "labels": _unless(LABEL_WORDS),
    "labels.path": _unless(()),
    "group.path": _unless(()),
}
# `*` stands for any key.
ANCHORS: dict[str, Anchor] = {
    **{f"{body}.{key}": anchor for body in ("data", "federation.sites.*") for key, anchor in _SOURCE.items()},
    **dict.fromkeys(OWN_CODE_KEYS, anchored),
    "model.init": _starting_point,
    "model.teacher": _starting_point,
    "train.optimizer": _python_file,
    "workload.network": _python_file,
}


def anchor_paths(tree: dict[str, Any], folder: Path) -> None:
    """In place. A value of the wrong type is left for the schema to refuse."""
    for key, anchor in ANCHORS.items():
        _apply(tree, key.split("."), anchor, folder)


def _apply(node: Any, keys: list[str], anchor: Anchor, folder: Path) -> Any:
    if not keys and isinstance(node, list):
        return [_apply(item, keys, anchor, folder) for item in node]
    if not keys and isinstance(node, str) and node:
        return anchor(node, folder)
    if keys and isinstance(node, dict):
        for key in node.keys() if keys[0] == "*" else node.keys() & keys[:1]:
            node[key] = _apply(node[key], keys[1:], anchor, folder)
    return node
