"""The `champion` alias. Each move is recorded in a tag of the registered model, for all who share it to see."""

import getpass
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Literal

from pydantic import ValidationError

from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError, IntegrityError, refuse_later
from jepaflow.configs.support.files import locked
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.tracking.client import ignoring, mlflow_client

CHAMPION = "champion"
MOVE_TAG = "champion_move."
LONGEST_REASON = 1000  # MLflow keeps 5,000 characters of a tag

Action = Literal["run", "promote", "rollback"]


class Move(Value):
    """`by` is the run that won the alias, or the person who moved it."""

    format: int = 1
    time: str
    action: Action
    by: str
    version: int
    previous: int | None
    reason: str


def promotion_lock() -> AbstractContextManager[None]:
    """Aliases have no compare-and-swap: without it, two runs could each beat the old champion, and the worse win."""
    return locked(Workspace.current().lock("promotion"))


def champion_version(name: str) -> int | None:
    with ignoring("RESOURCE_DOES_NOT_EXIST"):
        version = mlflow_client().get_registered_model(name).aliases.get(CHAMPION)
        return None if version is None else int(version)
    return None


def moves(name: str) -> list[Move]:
    """Oldest first."""
    texts = [text for _, text in sorted(_move_tags(name).items())]
    for text in texts:
        refuse_later(text, Move.model_fields["format"].default, f"{name}'s record of champions")
    try:
        return [Move.model_validate_json(text) for text in texts]
    except ValidationError:
        raise IntegrityError(f"{name}: one of its {MOVE_TAG}* tags is damaged. Delete that tag in MLflow.") from None


def set_champion(name: str, version: int, action: Action, by: str, reason: str) -> Move | None:
    """Call with the lock held. None if that version is the champion already."""
    client, previous = mlflow_client(), champion_version(name)
    if version == previous:
        return None
    now = datetime.now(UTC).isoformat(timespec="seconds")
    move = Move(time=now, action=action, by=by, version=version, previous=previous, reason=reason[:LONGEST_REASON])
    number = max(_move_tags(name), default=0) + 1
    client.set_registered_model_alias(name, CHAMPION, str(version))
    client.set_registered_model_tag(name, f"{MOVE_TAG}{number:05}", move.model_dump_json())
    return move


def promote(name: str, version: int, reason: str) -> Move | None:
    with promotion_lock():
        return set_champion(name, version, "promote", _person(), reason)


def roll_back(name: str, reason: str) -> Move:
    with promotion_lock():
        current = champion_version(name)
        earlier = (version for version in reversed(past_champions(moves(name), current)) if version != current)
        version = next((version for version in earlier if _exists(name, version)), None)
        if version is None:
            raise InputError(f"{name}: has no earlier champion. Choose one: jepaflow promote models:/{name}/VERSION")
        move = set_champion(name, version, "rollback", _person(), reason)
    assert move
    return move


def past_champions(history: list[Move], current: int | None) -> list[int]:
    """The champions that no rollback has undone, oldest first, so that a second rollback goes further back.

    The alias can also be moved in MLflow's UI, which shows as a move that starts elsewhere than the last one ended.
    """
    line: list[int] = []

    def reach(version: int | None) -> None:
        if version is not None and line[-1:] != [version]:
            line.append(version)

    for move in history:
        reach(move.previous)
        while move.action == "rollback" and line and line[-1] != move.version:
            line.pop()
        reach(move.version)
    reach(current)
    return line


def _move_tags(name: str) -> dict[int, str]:
    tags = mlflow_client().get_registered_model(name).tags
    numbers = {key: key.removeprefix(MOVE_TAG) for key in tags if key.startswith(MOVE_TAG)}
    return {int(number): tags[key] for key, number in numbers.items() if number.isdecimal()}


def _exists(name: str, version: int) -> bool:
    with ignoring("RESOURCE_DOES_NOT_EXIST"):
        return bool(mlflow_client().get_model_version(name, str(version)))
    return False


def _person() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
