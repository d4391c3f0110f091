"""Every stored format has a number. A later one is refused before anything else in it is read."""

import contextlib

from pydantic import BaseModel, ValidationError

from jepaflow.configs.errors import InputError

LATER = "was written by a later jepaflow. Upgrade to read it"


class _Numbered(BaseModel):
    format: int


def is_later(content: bytes | str, known: int) -> bool:
    """Whether this is JSON whose `format` is above `known`. Its other keys may be of any shape."""
    with contextlib.suppress(ValidationError):
        return _Numbered.model_validate_json(content).format > known
    return False


def refuse_later(content: bytes | str, known: int, where: object) -> None:
    if is_later(content, known):
        raise InputError(f"{where}: {LATER}.")
