"""`jepaflow promote` and `jepaflow rollback`: moving the `champion` alias by hand."""

from rich.console import Group
from rich.text import Text

from jepaflow.cli.result import Result
from jepaflow.cli.run import table
from jepaflow.configs.support.text import printable
from jepaflow.tasks.registry.champion import Move, moves

MAX_SHOWN = 10


def champion_history(name: str, version: int, move: Move | None) -> Result:
    uri, history = f"models:/{name}/{version}", moves(name)
    headline = f"{printable(uri)} is now the champion." if move else f"{printable(uri)} was the champion already."
    rows = [
        [each.time, each.action, f"{each.previous or '–'} → {each.version}", each.by, each.reason]
        for each in history[-MAX_SHOWN:]
    ]
    data = {"model_uri": uri, "moved": move is not None, "moves": [each.model_dump() for each in history]}
    return Result(data, Group(Text(headline), table(("time", "action", "version", "by", "reason"), rows)))


def promote(model: str, /, *, reason: str = "") -> Result:
    """Make a model version the champion, whatever its scores. The move is recorded.

    Parameters
    ----------
    model
        A version, such as models:/digits/3.
    reason
        Why, for the record.
    """
    from jepaflow.tasks.registry import champion
    from jepaflow.tasks.registry.versions import find_version, load_model

    name, version = find_version(model)
    load_model(f"models:/{name}/{version}")  # a damaged version must not be served
    return champion_history(name, version, champion.promote(name, version, reason))


def rollback(name: str, /, *, reason: str = "") -> Result:
    """Give the champion alias back to the version that held it before. The move is recorded.

    Parameters
    ----------
    name
        The registered model's name, such as digits.
    reason
        Why, for the record.
    """
    from jepaflow.tasks.registry.champion import CHAMPION, roll_back
    from jepaflow.tasks.registry.versions import require_model

    name = name.removeprefix("models:/").removesuffix(f"@{CHAMPION}")
    require_model(name, name)
    move = roll_back(name, reason)
    return champion_history(name, move.version, move)
