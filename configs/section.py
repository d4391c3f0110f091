"""The bases of the config's sections and of the values that cross a stage."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Part of a config: immutable, and a key that it does not know is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Value(BaseModel):
    """An immutable value that travels between stages and processes as JSON. NaN and infinities survive the trip."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")
