"""Config: where the samples come from and how they are split."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from jepaflow.configs.section import Section

LABEL_WORDS = ("auto", "folders", "none")
MAX_IMAGE_SIZE = 4096
MAX_CHANNELS = 512
MAX_WINDOW_SAMPLES = 1_000_000


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not a text encoding. Give one such as utf-8, cp1250 or shift_jis") from None
    return name


# Not written out while unset, since cache keys and fingerprints hash these sections.
Encoding = Annotated[Annotated[str, AfterValidator(_known_encoding)] | None, Field(exclude_if=lambda name: not name)]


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


class SignalsConfig(Section):
    rate: float = Field(125.0, ge=1, le=20_000, description="Samples a second after resampling.")
    window: PositiveFloat = Field(8.0, description="A window's length in seconds.")
    stride: PositiveFloat | None = Field(None, description="Seconds from one window to the next; by default `window`.")
    ecg: str | tuple[str, ...] | None = Field(None, description="The ECG channel's name, or several by preference.")
    ppg: str | tuple[str, ...] | None = Field(None, description="The PPG channel's name, or several by preference.")
    ecg_band: tuple[PositiveFloat, PositiveFloat] | None = Field((0.5, 40.0), description="The ECG's band-pass, Hz.")
    ppg_band: tuple[PositiveFloat, PositiveFloat] | None = Field((0.5, 8.0), description="The PPG's band-pass, Hz.")
    csv_rate: PositiveFloat | None = Field(None, description="The rate of CSV files; by default from their times.")
    encoding: Encoding = Field(None, description="The text encoding of CSV files; detected if not set.")

    @model_validator(mode="after")
    def _fits_the_rate(self) -> Self:
        if not 16 <= self.window * self.rate <= MAX_WINDOW_SAMPLES:
            raise ValueError(f"window × rate must be 16 to {MAX_WINDOW_SAMPLES:,} samples")
        if self.stride and self.stride * self.rate < 1:
            raise ValueError(f"stride: {self.stride} s is less than one sample")
        for key, band in (("ecg_band", self.ecg_band), ("ppg_band", self.ppg_band)):
            if band and not band[0] < min(band[1], 0.45 * self.rate):
                raise ValueError(f"{key}: the low edge must lie under the high edge and well under half the rate")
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
