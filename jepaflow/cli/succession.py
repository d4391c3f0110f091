"""What `promote` and `rollback` print: who the champion is, and how it came to be."""

from rich.console import Group
from rich.text import Text

from jepaflow.cli.result import Result
from jepaflow.cli.verdict import table
from jepaflow.tasks.data.wording import printable
from jepaflow.tasks.tracking.champion import Move, moves

MOST_SHOWN = 10


def succession(name: str, version: int, move: Move | None) -> Result:
    uri, history = f"models:/{name}/{version}", moves(name)
    headline = f"{printable(uri)} is now the champion." if move else f"{printable(uri)} was the champion already."
    rows = [
        [each.time, each.action, f"{each.previous or '–'} → {each.version}", each.by, each.reason]
        for each in history[-MOST_SHOWN:]
    ]
    data = {"model_uri": uri, "moved": move is not None, "moves": [each.model_dump() for each in history]}
    return Result(data, Group(Text(headline), table(("time", "action", "version", "by", "reason"), rows)))
