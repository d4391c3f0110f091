"""Turning a name in the config into the code that it stands for."""

import difflib
import importlib
from collections.abc import Iterable, Mapping
from typing import Any

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.own_code import OWN_CODE_KEYS, import_own, is_own


def suggestion(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or else all of them."""
    choices = sorted(valid)
    nearest = [choice for choice in choices if choice.casefold() == name.casefold()]
    nearest = nearest or difflib.get_close_matches(name, choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."


def resolve(name: str, registry: Mapping[str, str], key: str) -> Any:
    """Import what `name` stands for in a registry of "module:attribute" strings; `key` is where the user wrote it."""
    if name not in registry:
        if key in OWN_CODE_KEYS and is_own(name):
            return import_own(name, key)
        own = " Your own is written module:attribute." * (key in OWN_CODE_KEYS)
        raise InputError(f"{key}: {name!r} is unknown. {suggestion(name, registry)}{own}")
    module, attribute = registry[name].split(":")
    return getattr(importlib.import_module(module), attribute)
