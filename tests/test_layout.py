"""Imports point one way, and Prefect and MLflow stay at the edge."""

import ast
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOP = ["jepaflow", "flows", "tasks", "models", "configs"]
# From the top: each imports only those after it.
STAGES = [
    *(
        "experiments",
        "cleanup",
        "delivery",
        "report",
        "labelling",
        "registry",
        "tracking",
        "remote",
        "audit",
        "verification",
        "evaluation",
    ),
    *("federation", "training", "faults", "run", "sharding", "data"),
]
SOURCES = [path.relative_to(ROOT) for folder in TOP for path in (ROOT / folder).rglob("*.py")]


def imports(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = [node.module] if isinstance(node, ast.ImportFrom) else []
            yield from (".".join([*prefix, alias.name]).split(".") for alias in node.names)


def depth(parts):
    if parts[0] not in TOP:
        return 0, 0
    return TOP.index(parts[0]), STAGES.index(parts[1]) if parts[0] == "tasks" and parts[1] != "__init__.py" else 0


def importers(library):
    return [path for path in SOURCES if any(parts[0] == library for parts in imports(path))]


def own_imports():
    return [(path, parts[1:]) for path in SOURCES for parts in imports(path) if parts[0] == "jepaflow" and parts[1:]]


def test_every_stage_has_its_place_in_the_order():
    assert {path.parts[1] for path in SOURCES if path.parts[0] == "tasks"} == {*STAGES, "__init__.py"}


def test_imports_point_down():
    assert own_imports()
    assert [(str(path), parts) for path, parts in own_imports() if depth(parts) < depth(path.parts)] == []


def test_only_their_own_flows_and_commands_import_the_experiments():
    found = {path for path, parts in own_imports() if parts[:2] == ["tasks", "experiments"]}
    assert {str(path) for path in found if not path.is_relative_to("tasks/experiments")} == {
        f"{folder}/{name}.py" for folder in ("flows", "jepaflow/cli") for name in ("sweep", "check", "drill")
    }


def test_prefect_mlflow_and_torch_stay_where_they_belong():
    assert {path.name for path in importers("prefect") if path.parts[0] != "flows"} == {"task.py"}
    assert {path.parts[:2] for path in importers("mlflow")} == {("tasks", "tracking"), ("tasks", "registry")}
    assert "configs" not in {path.parts[0] for path in importers("torch")}


def test_every_package_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(["jepaflow", *path.parent.parts[path.parts[0] == "jepaflow" :]]) for path in SOURCES}
    assert set(listed) == found
