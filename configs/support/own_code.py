"""The user's own code, named as `module:attribute`: the files that it needs, and a stored model's copy of them.

A module that lies beside the config is written `/its/folder/module:attribute` once the config is loaded, so that worker
processes and a resumed run find it from any folder.
"""

import ast
import contextlib
import functools
import hashlib
import importlib
import os
import re
import sys
import threading
import traceback
import types
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.workspace import Workspace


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


if TYPE_CHECKING:
    from jepaflow.configs.schema import Config

# No other name is ever imported on a config's word.
OWN_CODE_KEYS = ("model.encoder", "model.objective", "federation.aggregator")
_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
OWN_NAME = re.compile(rf"(?P<folder>.*/)?(?P<module>[\w-]+(?:\.[\w-]+)*?)(?:\.py)?:(?P<attribute>{_DOTTED})", re.DOTALL)
_IMPORTING = threading.RLock()


def is_own(name: str) -> bool:
    return bool(OWN_NAME.fullmatch(name))


def own_code(config: "Config") -> dict[str, str]:
    """The keys under which a config names code that is not ours, with what they name."""
    named = {key: str(functools.reduce(getattr, key.split("."), config)) for key in OWN_CODE_KEYS}
    found = {key: name for key, name in named.items() if is_own(name)}
    files = {"train.optimizer": config.train.optimizer, "workload.network": config.workload and config.workload.network}
    return found | {key: name for key, name in files.items() if name and name.endswith(".py")}


def own_code_files(config: "Config") -> list[Path]:
    """The files that hold that code, and the neighbours that they import; but no installed module."""
    return [path for name in own_code(config).values() for path in files_of(name).values()]


def files_of(name: str) -> dict[Path, Path]:
    """The same for one name, by their paths within its folder."""
    parts = OWN_NAME.fullmatch(name)
    if parts and not parts["folder"]:
        return {}
    folder, module = (Path(parts["folder"]), parts["module"]) if parts else (Path(name).parent, Path(name).stem)
    return {path.relative_to(folder): path for path in files_needed(folder, module).values()}


def short_name(name: str) -> str:
    """As it is shown: without the folder."""
    return name.rpartition("/")[2]


def anchored(name: str, folder: Path) -> str:
    """The name with its folder, if the module lies there. Any other is left to be found among the installed ones."""
    parts = OWN_NAME.fullmatch(name)
    if not parts:
        return name
    folder = Path(os.path.realpath(folder / os.path.expanduser(parts["folder"] or "")))  # noqa: PTH111 (any text)
    if not parts["folder"] and not file_of(folder, parts["module"]):
        return name
    with _IMPORTING:  # a notebook's next run must see the file as it is now, as its workers will
        _take_modules({_package(folder)})
    return f"{folder / parts['module']}:{parts['attribute']}"


def import_own(name: str, key: str) -> Any:
    parts = OWN_NAME.fullmatch(name)
    assert parts
    module, attribute, folder = parts["module"], parts["attribute"], Path(parts["folder"] or "")
    try:
        local = parts["folder"] and file_of(folder, module)
        imported = _import_from(folder, module) if local else importlib.import_module(module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            where = f"in {parts['folder']}" if parts["folder"] else "beside the config"
            raise InputError(f"{key}: there is no module {module!r} {where}, and none is installed.") from None
        raise InputError(f"{key}: importing {module} raised {describe(error)}.") from error
    try:
        return functools.reduce(getattr, attribute.split("."), imported)
    except AttributeError:
        defined = [n for n, value in vars(imported).items() if getattr(value, "__module__", "") == imported.__name__]
        raise InputError(
            f"{key}: {module} has no {attribute!r}. It defines: {', '.join(defined) or 'nothing'}."
        ) from None


@contextlib.contextmanager
def blamed(key: str, name: str, contract: str) -> Iterator[None]:
    """An error in the user's code is bad input: it is told in one line, with what was expected."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{key}: {short_name(name)} raised {describe(error)}. {contract}") from error


def describe(error: BaseException) -> str:
    """An error in the user's code, with the last line that it passed outside the installed libraries."""
    own = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("jepaflow", *sys.stdlib_module_names)
        and "/site-packages/" not in frame.f_code.co_filename
    ]
    return f"{type(error).__name__}: {str(error).rstrip('.')}{own[-1] if own else ''}"


def _package(folder: Path) -> str:
    return f"_jepaflow_own_{hashlib.sha256(bytes(folder)).hexdigest()[:12]}"


def _take_modules(tops: Collection[str]) -> dict[str, types.ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}


def _import_from(folder: Path, module: str) -> types.ModuleType:
    """Under a package of the folder's own, so that two versions of `models.py` can be in one process."""
    package = _package(folder)
    with _IMPORTING:
        if f"{package}.{module}" in sys.modules:
            return sys.modules[f"{package}.{module}"]
        sys.modules.setdefault(package, types.ModuleType(package)).__path__ = [str(folder)]
        with _as_for_a_script(folder, {name.partition(".")[0] for name in files_needed(folder, module)}):
            return importlib.import_module(f"{package}.{module}")


@contextlib.contextmanager
def _as_for_a_script(folder: Path, neighbours: Collection[str]) -> Iterator[None]:
    """For the time of an import, the neighbours' names mean the files in this folder and no others."""
    hidden, before = _take_modules(neighbours), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # nothing is written to the user's folders
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.dont_write_bytecode = before
        sys.path.remove(str(folder))
        _take_modules(neighbours)
        sys.modules.update(hidden)


PARTS = ("encoder", "objective")


def store_code(config: Config, destination: Path) -> None:
    """Writes nothing for a model whose code is ours, or installed."""
    for part in PARTS:
        if name := own_code(config).get(f"model.{part}"):
            _write({within: path.read_bytes() for within, path in files_of(name).items()}, destination / part)


def with_stored_code(config: Config, stored: Path) -> Config:
    """The config, naming that copy. It is kept in the cache, since `stored` may be a download that is soon gone."""
    names = {}
    for part in PARTS:
        source = stored / part
        if files := {path.relative_to(source): path.read_bytes() for path in sorted(source.rglob("*.py"))}:
            folder = Workspace.current().cache / "code" / hashlib.sha256(repr(files).encode()).hexdigest()[:32]
            _write(files, folder)
            names[part] = f"{folder}/{short_name(getattr(config.model, part))}"
    return config.model_copy(update={"model": config.model.model_copy(update=names)})


def _write(files: dict[Path, bytes], folder: Path) -> None:
    for within, content in files.items():
        (folder / within).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / within, content)
