"""Config: how recordings are read and cut into windows."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from jepaflow.configs.section import Encoding, Section

MAX_WINDOW_SAMPLES = 1_000_000
MAX_GROUPS = 16  # each has an encoder
MAX_SIGNAL_CHANNELS = 512

Band = tuple[PositiveFloat, PositiveFloat]
# One channel: its name, or several by preference.
Names = str | Annotated[tuple[str, ...], Field(min_length=1)]
Groups = dict[str, str | Annotated[tuple[Names, ...], Field(min_length=1)]]


def _group_names(groups: Groups) -> Groups:
    """A group's name is also that of a file in the registered model, and `all` stands for every group."""
    lowered = {name.lower(): channels for name, channels in groups.items()}
    if wrong := [name for name in lowered if name == "all" or not re.fullmatch("[a-z][a-z0-9_]{0,31}", name)]:
        raise ValueError(f"{wrong[0]!r} cannot name a group. Use up to 32 letters, digits and _, such as ppg or acc")
    if not groups or len(lowered) < len(groups):
        raise ValueError("give each group once, as in {ppg: [ppg1, ppg2], acc: [x, y, z]}")
    return lowered


# These are not written out while unset, since cache keys and fingerprints hash this section.
_UNSET = Field(exclude_if=lambda value: not value)
Channels = Annotated[Literal["auto"] | Annotated[Groups, AfterValidator(_group_names)] | None, _UNSET]
TimeColumn = Annotated[str | None, _UNSET]
TimeUnit = Annotated[Literal["s", "ms", "us", "ns", "min", "h", "d"] | None, _UNSET]
Polarity = Annotated[dict[str, Literal["upright", "inverted", "auto"]], _UNSET]


class SignalsConfig(Section):
    rate: float = Field(125.0, ge=1, le=20_000, description="Samples a second after resampling.")
    window: PositiveFloat = Field(8.0, description="A window's length in seconds.")
    stride: PositiveFloat | None = Field(None, description="Seconds from one window to the next; by default `window`.")
    channels: Channels = Field(
        None, description="Groups of channels, as `{acc: [x, y, z]}`, or `auto`. If not set, one ECG and one PPG."
    )
    ecg: str | tuple[str, ...] | None = Field(None, description="The ECG channel's name, or several by preference.")
    ppg: str | tuple[str, ...] | None = Field(None, description="The PPG channel's name, or several by preference.")
    ecg_band: tuple[PositiveFloat, PositiveFloat] | None = Field((0.5, 40.0), description="The ECG's band-pass, Hz.")
    ppg_band: tuple[PositiveFloat, PositiveFloat] | None = Field((0.5, 8.0), description="The PPG's band-pass, Hz.")
    bands: Annotated[dict[str, Band | None], _UNSET] = Field({}, description="Any group's band-pass, Hz, or `null`.")
    polarity: Polarity = Field({}, description="For a group or a channel: `upright`, `inverted`, or `auto` by record.")
    incomplete: Literal["skip", "keep"] = Field(
        "skip", exclude_if=lambda it: it == "skip", description="Records and windows that lack some of the channels."
    )
    defects: Literal["drop", "keep"] = Field(
        "drop", exclude_if=lambda it: it == "drop", description="Windows with a flat or clipped stretch."
    )
    time: TimeColumn = Field(None, description="The time column of CSV files; found by its heading if not set.")
    time_unit: TimeUnit = Field(None, description="Its unit; from its heading or its values if not set.")
    csv_rate: PositiveFloat | None = Field(None, description="The rate of CSV files that have no times.")
    encoding: Encoding = Field(None, description="The text encoding of CSV files; detected if not set.")

    @property
    def groups(self) -> dict[str, list[tuple[str, ...]]]:
        """The groups that the config names: for each of their channels, its names by preference."""
        named = self.channels if isinstance(self.channels, dict) else {}
        short = {group: (names,) for group, names in (("ecg", self.ecg), ("ppg", self.ppg)) if names}
        return {
            group: [_as_tuple(names) for names in ((channels,) if isinstance(channels, str) else channels)]
            for group, channels in (named | short).items()
        }

    @model_validator(mode="after")
    def _fits_the_rate(self) -> Self:
        if not 16 <= self.window * self.rate <= MAX_WINDOW_SAMPLES:
            raise ValueError(f"window × rate must be 16 to {MAX_WINDOW_SAMPLES:,} samples")
        if self.stride and self.stride * self.rate < 1:
            raise ValueError(f"stride: {self.stride} s is less than one sample")
        bands = {f"bands.{group}": band for group, band in self.bands.items()}
        for key, band in (bands | {"ecg_band": self.ecg_band, "ppg_band": self.ppg_band}).items():
            if band and not band[0] < min(band[1], 0.45 * self.rate):
                raise ValueError(f"{key}: the low edge must lie under the high edge and well under half the rate")
        return self


def _as_tuple(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names
