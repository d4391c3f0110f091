"""Errors that a user is told about in one line, without a traceback: bad input, damage, or a later format."""

import contextlib

from pydantic import BaseModel, ValidationError


class InputError(ValueError):
    """Bad input (exit 2). The message names the file, key or value, and the fix."""


class IntegrityError(RuntimeError):
    """Something stored failed its checks (exit 3)."""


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


def causes(error: BaseException) -> list[BaseException]:
    """The error, what it was raised from or during, and so on."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain
