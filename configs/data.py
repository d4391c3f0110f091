"""Config: where the samples come from and how they are split."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from jepaflow.configs.section import Encoding, Section
from jepaflow.configs.signals import SignalsConfig

LABEL_WORDS = ("auto", "folders", "none")
MAX_IMAGE_SIZE = 4096
MAX_CHANNELS = 512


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


class SourceConfig(Section):
    """One body of data: all of a run's, or one named site's."""

    source: str | tuple[str, ...] | None = Field(
        None, description="`digits`, `fashion-mnist`, or one path or several. `--data` sets it."
    )
    labels: str | LabelsConfig = Field("auto", description="`auto`, `folders`, `none`, a table or a second folder.")
    group: str | GroupConfig | None = Field(
        None, description="What stays on one side of the split: a column of the labels table, or a pattern on the name."
    )


class DataConfig(SourceConfig):
    kind: Literal["image", "signal"] = Field("image", description="Images, or recordings of ECG and PPG.")
    image_size: Literal["auto"] | Annotated[int, Field(ge=1, le=MAX_IMAGE_SIZE)] = Field(
        "auto", description="Images become squares with this side."
    )
    channels: Literal["auto"] | Annotated[int, Field(ge=1, le=MAX_CHANNELS)] = Field(
        "auto", description="1 for grey, 3 for colour."
    )
    signals: SignalsConfig = SignalsConfig()
    holdout: float = Field(0.1, gt=0, lt=1, description="The share of groups that is never trained on.")
    subset_frac: float = Field(1.0, gt=0, le=1, description="Train on this seeded share of the training samples.")
    on_unreadable: Literal["error", "skip"] = Field("error", description="What a file that cannot be read does.")
    settle_seconds: float = Field(
        10.0, ge=0, le=600, description="Scheduled and `--if-changed` runs take only files that stay unchanged so long."
    )
