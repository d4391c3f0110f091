"""Reading YAML as people write it."""

import contextlib
import re
from pathlib import Path
from typing import Any

import yaml

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import guess_encoding

MAX_BYTES = 4_000_000
MAX_DEPTH = 20
# Aliases let a few lines stand for billions of values.
MAX_VALUES = 200_000

# YAML 1.2's scalars. PyYAML's own follow 1.1, where 1e-3 is text, 010 is 8 and 1:30 is 90.
# ruamel.yaml follows 1.2, but changes users' text: the site `01` became 1, and the name `2024-01-02` a date.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(?:0|[1-9][0-9]*(?:_[0-9]+)*)",
    "float": r"[-+]?(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
}
# No-break spaces from a web page, where they stand for layout. Within a value they may be part of a file's name.
_PASTED_SPACES = re.compile("(?<![^\n:,-])[ \xa0]+")


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {}


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either YAML version would read as something other than text."""


for _tag, _pattern in _SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: a config may have at most {MAX_BYTES:,} bytes. Is this the right file?")
    text = content.decode(guess_encoding(content), errors="replace").removeprefix("\ufeff")
    if text.lstrip().startswith(("{", "[")):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, which PyYAML refuses
    return parse_yaml(_PASTED_SPACES.sub(lambda found: " " * len(found[0]), text), str(path))


def parse_yaml(text: str, origin: str) -> Any:
    """Keys are always text, so a site may be called `no` or `01`; a key given twice is an error."""
    values = 0

    def build(node: yaml.Node, depth: int) -> Any:
        nonlocal values
        values += 1
        if depth > MAX_DEPTH or values > MAX_VALUES:
            raise _too_large(origin)
        if isinstance(node, yaml.SequenceNode):
            return [build(item, depth + 1) for item in node.value]
        if not isinstance(node, yaml.MappingNode):
            value = loader.construct_object(node)
            return _text(value) if isinstance(value, str) else value
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            where = f"{origin}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{where}: a key must be plain text.")
            if (name := _text(key.value)) in own:
                raise InputError(f"{where}: {name!r} is given twice. Keep one.")
            built = build(value, depth + 1)
            if name == "<<" and isinstance(built, dict):
                merged |= built
            else:
                own[name] = built
        return merged | own

    try:
        _check_size(text, origin)
        loader = _Loader(text)
        root = loader.get_single_node()
        return None if root is None else build(root, 0)
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: not valid YAML ({error.problem}). Check its indents and quotes.") from None
    except RecursionError:
        raise _too_large(origin) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        raise InputError(f"{origin}: not valid YAML ({str(error).splitlines()[0]}). Save it as plain text.") from None


def _too_large(origin: str) -> InputError:
    return InputError(f"{origin}: nested over {MAX_DEPTH} deep, or over {MAX_VALUES:,} values. Simplify it.")


def _check_size(text: str, origin: str) -> None:
    """With libyaml, where there is one: the parser in Python would take a minute to reach the end of such a file."""
    depth = nodes = 0
    with contextlib.suppress(yaml.YAMLError):  # the other parser's messages say more
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            nodes += isinstance(event, yaml.NodeEvent)
            if depth > MAX_DEPTH or nodes > MAX_VALUES:
                raise _too_large(origin)


def _text(text: str) -> str:
    if "\0" in text:
        raise ValueError(f"{text[:80]!r} has a NUL character; write backslashes within single quotes")
    # JSON spells an emoji as two escapes, which PyYAML leaves apart.
    return text.encode("utf-16", "surrogatepass").decode("utf-16")


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)
