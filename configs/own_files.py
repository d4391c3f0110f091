"""The files in a user's folder that a module of theirs needs, found without running any of them."""

import ast
from collections.abc import Iterator
from pathlib import Path


def file_of(folder: Path, module: str) -> Path | None:
    stem = folder.joinpath(*module.split("."))
    return next((path for path in (stem / "__init__.py", Path(f"{stem}.py")) if path.is_file()), None)


def files_needed(folder: Path, module: str) -> dict[str, Path]:
    """By module: the module's own file, its packages', and those that any of them imports from the same folder."""
    found: dict[str, Path] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        waiting += [name.rpartition(".")[0]] if "." in name else []
        ours = name.partition(".")[0] == "jepaflow"  # the folder may be a clone of it
        if name and not ours and name not in found and (path := file_of(folder, name)):
            found[name] = path
            waiting += _imported_by(path, path.parent.relative_to(folder).parts)
    return dict(sorted(found.items()))


def _imported_by(path: Path, package: tuple[str, ...]) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # importing it says where
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: max(0, len(package) + 1 - node.level)] if node.level else ()
            yield from (".".join(filter(None, (*above, node.module, alias.name))) for alias in node.names)
