"""Config: how recordings are read and cut into windows."""

from typing import Self

from pydantic import Field, PositiveFloat, model_validator

from jepaflow.configs.section import Encoding, Section

MAX_WINDOW_SAMPLES = 1_000_000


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
