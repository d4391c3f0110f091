"""A user's objective."""

from jepaflow.configs.errors import InputError
from jepaflow.configs.own_code import import_own, short_name
from jepaflow.models.objectives.base import Objective

KEY = "model.objective"
NEEDED = ("forward", "views", "embedders")


def own_objective(name: str) -> type[Objective]:
    """Checked now, since `views` and `embedders` may first be called long after training starts."""
    found = import_own(name, KEY)
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise InputError(f"{KEY}: {short_name(name)} must be a subclass of jepaflow.extend.Objective.")
    if lacking := [method for method in NEEDED if getattr(found, method) is getattr(Objective, method)]:
        raise InputError(f"{KEY}: {short_name(name)} must define {' and '.join(lacking)}.")
    return found
