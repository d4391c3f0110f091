"""`jepaflow rollback`."""

from jepaflow.cli.result import Result


def rollback(name: str, /, *, reason: str = "") -> Result:
    """Give the champion alias back to the version that held it before. The move is recorded.

    Parameters
    ----------
    name
        The registered model's name, such as digits.
    reason
        Why, for the record.
    """
    from jepaflow.cli.succession import succession
    from jepaflow.tasks.tracking.champion import CHAMPION, roll_back
    from jepaflow.tasks.tracking.registry import require_model

    name = name.removeprefix("models:/").removesuffix(f"@{CHAMPION}")
    require_model(name, name)
    move = roll_back(name, reason)
    return succession(name, move.version, move)
