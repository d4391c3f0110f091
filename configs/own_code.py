"""The user's own code, which a config names as `module:attribute`.

A module that lies beside the config is written `/its/folder/module:attribute` once the config is loaded, so that worker
processes and a resumed run find it from any folder.
"""

import functools
import hashlib
import importlib
import re
import sys
import threading
import traceback
import types
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jepaflow.configs.errors import InputError

if TYPE_CHECKING:
    from jepaflow.configs.schema import Config

# No other name is ever imported on a config's word.
OWN_CODE_KEYS = ("model.encoder", "model.objective", "federation.aggregator")
_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
OWN_NAME = re.compile(rf"(?P<folder>.*/)?(?P<module>[\w-]+(?:\.[\w-]+)*?)(?:\.py)?:(?P<attribute>{_DOTTED})", re.DOTALL)
_IMPORTING = threading.RLock()


def own_code(config: "Config") -> dict[str, str]:
    """The keys under which a config names code that is not ours, with what they name."""
    named = {key: str(functools.reduce(getattr, key.split("."), config)) for key in OWN_CODE_KEYS}
    found = {key: name for key, name in named.items() if OWN_NAME.fullmatch(name)}
    optimizer = config.train.optimizer
    return found | ({"train.optimizer": optimizer} if optimizer.endswith(".py") else {})


def own_code_files(config: "Config") -> list[Path]:
    """The files that hold that code, but for installed modules."""
    parsed = ((name, OWN_NAME.fullmatch(name)) for name in own_code(config).values())
    files = (_file(Path(), parts) if parts else Path(name) for name, parts in parsed if "/" in name)
    return [path for path in files if path and path.is_file()]


def anchored(name: str, folder: Path) -> str:
    """The name with its folder, if the module lies there. Any other is left to be found among the installed ones."""
    parts = OWN_NAME.fullmatch(name)
    if not parts or not (parts["folder"] or _file(folder, parts)):
        return name
    return f"{_folder(folder, parts).resolve() / parts['module']}:{parts['attribute']}"


def import_own(name: str, key: str) -> Any:
    parts = OWN_NAME.fullmatch(name)
    assert parts
    module, attribute = parts["module"], parts["attribute"]
    try:
        local = parts["folder"] and _file(Path(), parts)
        imported = _import_from(_folder(Path(), parts), module) if local else importlib.import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            where = f"in {parts['folder']}" if parts["folder"] else "beside the config or in the current folder"
            raise InputError(f"{key}: there is no module {module!r} {where}, and none is installed.") from None
        raise InputError(f"{key}: importing {module} raised {describe(error)}.") from error
    try:
        return functools.reduce(getattr, attribute.split("."), imported)
    except AttributeError:
        defined = [n for n, value in vars(imported).items() if getattr(value, "__module__", "") == imported.__name__]
        raise InputError(
            f"{key}: {module} has no {attribute!r}. It defines: {', '.join(defined) or 'nothing'}."
        ) from None


def describe(error: BaseException) -> str:
    """An error in the user's code, with the last line that it passed outside the installed libraries."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames[1:] if not re.search(r"^<|/(site-packages|importlib)/|own_code", frame.filename)]
    where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{where}"


def _folder(above: Path, parts: re.Match[str]) -> Path:
    return above / Path(parts["folder"] or "").expanduser()


def _file(above: Path, parts: re.Match[str]) -> Path | None:
    stem = _folder(above, parts).joinpath(*parts["module"].split("."))
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


def _import_from(folder: Path, module: str) -> types.ModuleType:
    """Under a package of the folder's own, so that `models.py` is neither hidden by another nor hides one."""
    package = f"_jepaflow_own_{hashlib.sha256(bytes(folder)).hexdigest()[:12]}"
    with _IMPORTING:
        if package not in sys.modules:
            sys.modules[package] = types.ModuleType(package)
            sys.modules[package].__path__ = [str(folder)]
            sys.path.append(str(folder))  # for its own imports of its neighbours; last, so that it shadows nothing
        if f"{package}.{module}" not in sys.modules:
            importlib.invalidate_caches()
        before, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # nothing is written to the user's folders
        try:
            return importlib.import_module(f"{package}.{module}")
        finally:
            sys.dont_write_bytecode = before
