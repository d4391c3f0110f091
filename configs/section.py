"""The bases of the config's sections and of the values that cross a stage."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from jepaflow.configs.support.errors import IntegrityError, refuse_later


class Section(BaseModel):
    """Part of a config: immutable, and a key that it does not know is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _true_is_no_number(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """pydantic would read `rotate: true` as one degree."""
        value = validate(given)
        if given is True and value is not True:
            raise ValueError("should be a number")
        return value


class Value(BaseModel):
    """An immutable value that travels between stages and processes as JSON. NaN and infinities survive the trip."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a stored value, whose `format` field says which release's layout it has."""
        content = path.read_bytes()
        refuse_later(content, cls.model_fields["format"].default, path)
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            problem = error.errors()[0]
            raise IntegrityError(f"{path}: damaged ({problem['msg']}, at {problem['loc']}).") from None


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not a text encoding. Give one such as utf-8, cp1250 or shift_jis") from None
    return name


# Not written out while unset, since cache keys and fingerprints hash these sections.
Encoding = Annotated[Annotated[str, AfterValidator(_known_encoding)] | None, Field(exclude_if=lambda name: not name)]
