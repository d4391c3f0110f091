"""The config reference, written from the schema: `make docs`."""

import json
from collections.abc import Iterator

from pydantic import BaseModel

from jepaflow.configs.explain import sections_in
from jepaflow.configs.schema import Config

INTRODUCTION = """\
# Config reference

`make docs` writes this page from the schema. `jepaflow config PRESET_OR_FILE` prints a config with its defaults.

- `extends` names a preset or another file. Mappings merge key by key; anything else is replaced.
- Paths are relative to the file that gives them, and to the current folder on the command line.
- `--set KEY=VALUE` takes a dotted key and a YAML value. `1e-3` is a number, keys are text, and none may stand twice.
- The defaults below are the schema's. Presets change some.
"""


def reference() -> str:
    sections = {
        name: field.default for name, field in Config.model_fields.items() if isinstance(field.default, BaseModel)
    }
    tables = {"Top level": [row for row in _rows(Config, "") if row[0].split(".")[0] not in sections]}
    tables |= {name: list(_rows(type(section), f"{name}.")) for name, section in sections.items()}
    lines = [INTRODUCTION]
    for title, rows in tables.items():
        lines += [f"## {title}", "", "| key | default | meaning |", "|---|---|---|"]
        lines += [*(f"| `{key}` | {default} | {meaning} |" for key, default, meaning in rows), ""]
    return "\n".join(lines)


def _rows(section: type[BaseModel], prefix: str) -> Iterator[tuple[str, str, str]]:
    for name, field in section.model_fields.items():
        if not isinstance(field.default, BaseModel):
            default = (
                "required" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
            )
            yield prefix + name, default.replace('"', ""), (field.description or "").replace("|", "\\|")
        if prefix + name != "federation.sites":  # a named site's keys are those of `data`
            for inner in sections_in(field.annotation):
                yield from _rows(inner, f"{prefix}{name}.")


if __name__ == "__main__":
    print(reference(), end="")
