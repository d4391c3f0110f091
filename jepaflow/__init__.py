"""jepaflow: from unlabelled data to a verified, registered JEPA encoder. Nothing heavy is imported until it is used."""

import importlib
from typing import TYPE_CHECKING, Any

from jepaflow.configs.support.errors import InputError, IntegrityError

if TYPE_CHECKING:
    from jepaflow.model import load
    from jepaflow.running import fit, run
    from jepaflow.serving.server import serve
    from jepaflow.tasks.faults.watch import watch
    from jepaflow.tasks.labelling.suggestions import suggest

__all__ = ["InputError", "IntegrityError", "fit", "load", "run", "serve", "suggest", "watch"]

_HOMES = {
    "fit": "jepaflow.running",
    "load": "jepaflow.model",
    "run": "jepaflow.running",
    "serve": "jepaflow.serving.server",
    "suggest": "jepaflow.tasks.labelling.suggestions",
    "watch": "jepaflow.tasks.faults.watch",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("jepaflow")
    if name not in _HOMES:
        raise AttributeError(f"module 'jepaflow' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
