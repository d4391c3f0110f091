"""One clear sentence from pydantic's list of complaints about a config."""

import difflib
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from jepaflow.configs.schema import Config


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)


def all_keys(section: type[BaseModel] = Config) -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield name
        for inner in sections_in(field.annotation):
            yield from (f"{name}.{key}" for key in all_keys(inner))


def explain(error: ValidationError, root: type[BaseModel] = Config) -> str:
    # A union complains once for each of its forms; the deepest complaint is about the form that was meant.
    located = [
        (_follow(root, problem["loc"], problem["type"] == "extra_forbidden"), problem) for problem in error.errors()
    ]
    first = located[0][0][0]
    related = [item for item in located if item[0][0][: len(first)] == first]
    (path, section), problem = max(related, key=lambda item: len(item[0][0]))
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        return f"{key}: there is no such key. {_nearest_key(root, path, section)}"
    if problem["type"] == "missing":
        return f"{key}: is missing. Set it."
    wishes = dict.fromkeys(
        other["msg"].removeprefix("Value error, ").removeprefix("Input ").split(" or instance of")[0]
        for (where, _), other in related
        if where == path
    )
    given = problem["input"]
    value = "" if isinstance(given, dict) else f"{repr(given)[:80]} does not fit: "
    wanted = ", or ".join(wishes).replace("a valid tuple", "a list, in [ ]").replace("dictionary", "mapping")
    quotes = isinstance(given, int | float) and "valid string" in wanted
    return f"{key}: " * bool(key) + value + wanted + "." + " If it is a name, put it in quotes." * quotes


def _follow(
    root: type[BaseModel], location: tuple[int | str, ...], ends_in_unknown_key: bool
) -> tuple[tuple[str, ...], type[BaseModel]]:
    """The user's keys in a location, without pydantic's names for the forms of a union; and the last section."""
    path: list[str] = []
    section: type[BaseModel] | None = root
    last: type[BaseModel] = root
    takes_any_key = False
    for place, part in enumerate(location, 1):
        if takes_any_key or isinstance(part, int) or (ends_in_unknown_key and place == len(location)):
            path.append(str(part))
            takes_any_key = False
        elif section and part in section.model_fields:
            path.append(part)
            section = next(sections_in(section.model_fields[part].annotation), None)
            last = section or last
        else:
            takes_any_key = part.startswith("dict[")
    return tuple(path), last


def _nearest_key(root: type[BaseModel], path: tuple[str, ...], section: type[BaseModel]) -> str:
    if ".".join(path) in all_keys():
        return f"In a file, write it as {': {'.join(path[-1].split('.'))}: …{'}' * path[-1].count('.')}."
    siblings = [*section.model_fields, *(["extends"] if section is Config else [])]
    elsewhere = [key for key in all_keys(root) if key.rsplit(".", 1)[-1] == path[-1]]
    close = difflib.get_close_matches(path[-1], siblings, n=1, cutoff=0.75 if elsewhere else 0.5)
    if close:
        return f"Did you mean {'.'.join([*path[:-1], close[0]])}?"
    return f"Did you mean {elsewhere[0]}?" if elsewhere else f"Choose from: {', '.join(siblings)}."
