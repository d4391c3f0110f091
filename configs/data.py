"""Config: where the samples come from and how they are split."""

from typing import Literal

from pydantic import Field, PositiveInt

from jepaflow.configs.section import Section


class LabelsConfig(Section):
    path: str = Field(description="A table, or a second folder of images with one subfolder a class.")
    id: str | None = Field(None, description="The table's column of file or record names; found if not set.")
    columns: tuple[str, ...] | None = Field(None, description="The label columns; all others if not set.")


class GroupConfig(Section):
    path: str = Field(description="A table that gives each file or record its group.")
    id: str | None = Field(None, description="The table's column of file or record names; found if not set.")
    column: str = Field(description="The column that holds the group.")


class SourceConfig(Section):
    """One body of data: all of a run's, or one named site's."""

    source: str | tuple[str, ...] | None = Field(
        None, description="`digits`, `fashion-mnist`, or one path or several. `--data` sets it."
    )
    labels: str | LabelsConfig = Field("auto", description="`auto`, `folders`, `none`, a table or a second folder.")
    group: str | GroupConfig | None = Field(
        None, description="What must not straddle a split: a column of the labels table, or a pattern on the name."
    )


class DataConfig(SourceConfig):
    image_size: Literal["auto"] | PositiveInt = Field("auto", description="Images become squares with this side.")
    channels: Literal["auto"] | PositiveInt = Field("auto", description="1 for grey, 3 for colour.")
    holdout: float = Field(0.1, gt=0, lt=1, description="The share of groups that is never trained on.")
    subset_frac: float = Field(1.0, gt=0, le=1, description="Train on this seeded share of the training samples.")
    on_unreadable: Literal["error", "skip"] = Field("error", description="What a file that cannot be read does.")
