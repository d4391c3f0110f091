"""Config: where the samples come from and how they are split."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from jepaflow.configs.section import Encoding, Section
from jepaflow.configs.signals import SignalsConfig

LABEL_WORDS = ("auto", "folders", "none")
MAX_IMAGE_SIZE = 4096
MAX_CHANNELS = 512
MIN_TILE = 8


def is_url(path: str) -> bool:
    return bool(re.match(r"([a-z][a-z0-9]*::)*[a-z][a-z0-9+]+://", path))


class TableConfig(Section):
    path: str = Field(description="A table; with a `*` in its name, one file for each record.")
    id: str | None = Field(None, description="The table's column of file or record names; found if not set.")
    header: tuple[str, ...] | None = Field(None, description="Names for the columns of a table that has no header.")
    encoding: Encoding = Field(None, description="The text encoding, such as `cp1250`; detected if not set.")


class LabelsConfig(TableConfig):
    path: str = Field(description="A table, one table a record (`*` in the name), or a second folder of classes.")
    columns: tuple[str, ...] | None = Field(None, description="The label columns; all others if not set.")
    kinds: dict[str, Literal["classification", "regression"]] = Field(
        {}, description="The kind of a label column, where its values do not tell."
    )
    time: str | None = Field(None, description="A column of seconds: a window takes the mean of the rows within it.")
    span: tuple[float, float] | tuple[str, str] | None = Field(
        None, description="A label holds only for windows between these two times: seconds, or two columns of them."
    )
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark, where numbers like 1,234 hide it.")

    @model_validator(mode="after")
    def _one_kind_of_time(self) -> Self:
        if self.time and self.span:
            raise ValueError("set `time` or `span`, not both")
        if self.span and not isinstance(self.span[0], str) and float(self.span[0]) >= float(self.span[1]):
            raise ValueError(f"span: {list(self.span)} must run from an earlier time to a later one")
        return self


class GroupConfig(TableConfig):
    column: str | None = Field(None, description="The column that holds the group.")
    pattern: str | None = Field(None, description="With one file a record: a pattern that finds the group in its text.")

    @model_validator(mode="after")
    def _one_way_to_the_group(self) -> Self:
        if (self.column is None) == (self.pattern is None):
            raise ValueError("set either `column` or `pattern`")
        if self.pattern and "*" not in self.path:
            raise ValueError("`pattern` searches one file for each record, so `path` needs a * for the record's name")
        return self


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("give the value for black and then a higher one for white, as in [-1000, 400]")
    return bounds


def _unset(value: object) -> bool:
    """Such keys are not written out, since cache keys and fingerprints hash these sections."""
    return not value


ClassName = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]


class SourceConfig(Section):
    """One body of data: all of a run's, or one named site's."""

    source: str | tuple[str, ...] | None = Field(
        None, description="`digits`, `fashion-mnist`, or one path or URL, or several. `--data` sets it."
    )
    labels: str | LabelsConfig = Field("auto", description="`auto`, `folders`, `none`, a table or a second folder.")
    group: str | GroupConfig | None = Field(
        None, description="What stays on one side of the split: a column of the labels table, or a pattern on the name."
    )
    range: Annotated[tuple[float, float], AfterValidator(_rising)] | None = Field(
        None,
        exclude_if=_unset,
        description="The pixel values that are black and white, such as `[-1000, 400]`; guessed if not set.",
    )
    exclude: Annotated[tuple[str, ...], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)] = Field(
        (),
        exclude_if=_unset,
        description="Patterns for the names of files or folders to leave out, such as `*_mask.*`.",
    )
    classes: dict[ClassName, ClassName] = Field(
        {}, exclude_if=_unset, description="New names for classes, such as `{lymphocytes: lymphocyte}`."
    )


class DataConfig(SourceConfig):
    kind: Literal["image", "signal"] = Field("image", description="Images, or recordings of signals.")
    image_size: Literal["auto"] | Annotated[int, Field(ge=1, le=MAX_IMAGE_SIZE)] = Field(
        "auto", description="Images become squares with this side."
    )
    channels: Literal["auto"] | Annotated[int, Field(ge=1, le=MAX_CHANNELS)] = Field(
        "auto", description="1 for grey, 3 for colour."
    )
    resize: Literal["stretch", "pad", "crop"] | None = Field(
        None,
        exclude_if=_unset,
        description="How images become square: `stretch` (unless a model crops), `pad`, `crop`.",
    )
    tile: Annotated[int, Field(ge=MIN_TILE, le=MAX_IMAGE_SIZE)] | None = Field(
        None, exclude_if=_unset, description="Cut images into tiles of this side, with the file as their group."
    )
    signals: SignalsConfig = SignalsConfig()
    holdout: float = Field(0.1, gt=0, lt=1, description="The share of groups that is never trained on.")
    subset_frac: float = Field(1.0, gt=0, le=1, description="Train on this seeded share of the training samples.")
    on_unreadable: Literal["error", "skip"] = Field("error", description="What a file that cannot be read does.")
    settle_seconds: float = Field(
        10.0, ge=0, le=600, description="Scheduled and `--if-changed` runs take only files that stay unchanged so long."
    )

    def at(self, site: SourceConfig) -> Self:
        """With one site's own keys. The run's `range` and `classes` are defaults, and its `exclude` is added."""
        shared = {
            "range": site.range or self.range,
            "exclude": tuple(dict.fromkeys(self.exclude + site.exclude)),
            "classes": self.classes | site.classes,
        }
        return self.model_copy(update={key: getattr(site, key) for key in SourceConfig.model_fields} | shared)
