"""A submission's file, loaded afresh, with `algoperf` importable for as long as its code runs."""

import contextlib
import importlib.util
import inspect
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.own_code import describe
from jepaflow.tasks.experiments.algoperf import spec

REQUIRED = ("get_batch_size", "init_optimizer_state", "update_params", "data_selection")
PACKAGES = ("algoperf", "algorithmic_efficiency")
ADVICE = {
    "absl": 'Install it with the extra: pip install ".[algoperf]".',
    **dict.fromkeys(("jax", "flax", "optax"), "JAX submissions are not supported."),
    **dict.fromkeys(PACKAGES, "Of AlgoPerf's package, only `spec` and `pytorch_utils.pytorch_setup` are offered."),
}
OWN_PACKAGE = "_jepaflow_submission"
_RUNNING = threading.RLock()


class Unsupported(InputError):
    """An optimizer and a workload that cannot work together, through no fault of either."""


class BrokenSubmission(InputError):
    """A submission that does not keep to the interface."""


class BrokenImport(BrokenSubmission):
    """One that raised as it was imported."""


class Unstorable(Unsupported):
    """State that cannot be carried from one round to the next."""


class Submission:
    def __init__(self, file: str, device: torch.device) -> None:
        path = Path(file)
        self.name = path.name
        if not path.is_file():
            raise InputError(f"{file}: there is no such submission.")
        package = _package(OWN_PACKAGE, path.parent)
        self._roots = _roots(path)
        self._modules = {**_algoperf(device), OWN_PACKAGE: package}
        self.module = self._import(path)
        if lacking := [name for name in REQUIRED if not self.has(name)]:
            raise BrokenSubmission(f"{self.name}: a submission must define {', '.join(lacking)}.")

    def has(self, function: str) -> bool:
        return callable(getattr(self.module, function, None))

    def declares(self, function: str, parameter: str) -> bool:
        return parameter in inspect.signature(getattr(self.module, function)).parameters

    def line_of(self, function: str) -> int | None:
        code = getattr(inspect.unwrap(getattr(self.module, function)), "__code__", None)
        return code.co_firstlineno if code else None

    def call(self, function: str, /, *arguments: Any, **named: Any) -> Any:
        with self._loaded():
            return getattr(self.module, function)(*arguments, **named)

    def _import(self, path: Path) -> ModuleType:
        found = importlib.util.spec_from_file_location(f"{OWN_PACKAGE}.{path.stem.replace('.', '_')}", path)
        assert found
        module = self._modules[found.name] = importlib.util.module_from_spec(found)
        importlib.invalidate_caches()
        with self._loaded():
            before = set(sys.modules)
            try:
                # From the source itself: cached bytecode misses an edit that is made within the same second.
                exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
            except (Exception, SystemExit) as error:
                missing = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
                raise BrokenImport(
                    f"{self.name}: importing it raised {describe(error)}. {ADVICE.get(missing, '')}".rstrip()
                ) from error
            finally:  # its neighbours go with it, so that two submissions can each have a `utils.py`
                self._modules |= {name: sys.modules[name] for name in set(sys.modules) - before if self._is_own(name)}
        return module

    def _is_own(self, name: str) -> bool:
        top = name.partition(".")[0]
        known = vars(sys.modules.get(top, sys))
        places = [Path(place) for place in known.get("__path__") or [known.get("__file__") or ""]]
        return top == OWN_PACKAGE or any(str(place.parent) in self._roots for place in places)

    @contextlib.contextmanager
    def _loaded(self) -> Iterator[None]:
        with _RUNNING:
            hidden = {name: sys.modules[name] for name in self._modules if name in sys.modules}
            path, dont_write_bytecode = sys.path, sys.dont_write_bytecode
            sys.modules.update(self._modules)
            sys.path, sys.dont_write_bytecode = [*path, *self._roots], True  # nothing is written to the user's folders
            try:
                yield
            finally:
                sys.path, sys.dont_write_bytecode = path, dont_write_bytecode
                for name in self._modules:
                    sys.modules.pop(name, None)
                sys.modules.update(hidden)


def _roots(path: Path) -> list[str]:
    """The file's folder, and the top of its repository if it imports from there, as `submissions.x.y` does."""
    imported = re.findall(r"^\s*(?:from|import)\s+(\w+)", path.read_text(errors="replace"), re.MULTILINE)
    return [str(path.parent), *(str(above.parent) for above in path.parents if above.name in imported)]


def _package(name: str, *folders: Path) -> ModuleType:
    package = ModuleType(name)
    package.__path__ = [str(folder) for folder in folders]
    return package


def _algoperf(device: torch.device) -> dict[str, ModuleType]:
    def pytorch_setup() -> tuple[bool, int, torch.device, int]:
        """No DDP, rank 0, the device, and one of it: ranks share a batch without the submission's help."""
        return False, 0, device, 1

    modules: dict[str, ModuleType] = {}
    for name in PACKAGES:
        package, pytorch_utils = _package(name), ModuleType(f"{name}.pytorch_utils")
        vars(pytorch_utils).update(pytorch_setup=pytorch_setup)
        vars(package).update(spec=spec, pytorch_utils=pytorch_utils)
        modules |= {name: package, f"{name}.spec": spec, f"{name}.pytorch_utils": pytorch_utils}
    return modules
