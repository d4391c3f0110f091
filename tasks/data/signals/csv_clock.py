"""A CSV file's times: which column holds them, their unit, and the sampling rate and gaps that they show."""

import math
import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from jepaflow.configs.signals import SignalsConfig
from jepaflow.tasks.data.files.dialect import SECONDS_PER, TIME_HEADING, heading_key
from jepaflow.tasks.data.signals.recording import MAX_RATE

TIME_WORD = re.compile(r"timestamp|\b(time|datetime|date|epoch|unix|elapsed|clock|millis|micros|ts)\b|^(t|ms|us|ns) ")
COUNTER_HEADING = re.compile(r"(\w+ )?(samples?|index|idx|counter|count|seq|frame|row)( \w+)?|[ikn]|")
UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "d": 86_400.0}
DAY = 86_400
UNIX_TIMES = (9e8, 4.2e9)  # 1998 to 2103
LIKELY_RATES = (20, 2_000)  # under a factor of 1,000 apart, so that at most one unit fits
WRAP_SHARE = 0.02  # a timer that runs backwards has wrapped, if that leaves a step under this share of its period
CLOCK = re.compile(r"(?:(\d+) days?,? )?(?:(\d+):)?(\d+):(\d+(?:[.,:]\d+)?) ?([AP]M)?", re.IGNORECASE)


def words_of(heading: str) -> str:
    return heading_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading))


def time_rank(heading: str) -> int | None:
    """The lowest is the likeliest time column. A sensor's own clock is steadier than that of the phone that logs it."""
    if TIME_HEADING.fullmatch(heading_key(heading)):
        return 0
    if not TIME_WORD.search(words := words_of(heading)):
        return None
    return 1 if re.search("sensor|device", words) else 2


def unit_of(heading: str, first: float, step: float, config: SignalsConfig) -> tuple[float | None, str]:
    """The seconds in one unit of a column of numbers, or None if it counts samples; and that in words."""
    if config.time_unit:
        return UNITS[config.time_unit], f"in {config.time_unit}"
    stated = next((SECONDS_PER[word] for word in words_of(heading).split() if word in SECONDS_PER), None)
    if stated and (not config.csv_rate or 1 / MAX_RATE <= step * stated <= 1):
        return stated, f"in {next(name for name, unit in UNITS.items() if unit == stated)}"
    guesses: tuple[Callable[[float], bool], ...] = (
        lambda unit: step != 1 and math.isclose(step * unit * (config.csv_rate or 0), 1, rel_tol=0.02),
        lambda unit: UNIX_TIMES[0] <= first * unit <= UNIX_TIMES[1] and max(1, step) * unit <= 1,
        lambda unit: unit == 1 and 1 / MAX_RATE <= step < 1,
        lambda unit: step != 1 and 1 / LIKELY_RATES[1] <= step * unit <= 1 / LIKELY_RATES[0],
    )
    if name := next((name for fits in guesses for name, unit in UNITS.items() if fits(unit)), None):
        return UNITS[name], f"taken to be in {name}"
    return (None, "taken to count samples") if config.csv_rate else (1.0, "taken to be in s")


class Ticks:
    """Reads a column chunk by chunk, as numbers that run on past midnight and past the end of a timer's range."""

    def __init__(self, numbers: Callable[[pd.Series], np.ndarray], *, counts_samples: bool) -> None:
        self.numbers, self.counts_samples = numbers, counts_samples
        self.in_seconds = False
        self._last, self._offset = np.nan, 0.0
        self._dates: dict[str, int] = {}

    def __call__(self, column: pd.Series) -> np.ndarray:
        first = next(iter(column.dropna()), "")
        if isinstance(first, str) and ":" in first:
            self.in_seconds = True
            ticks = self._seconds(column.astype("string").str.strip("'[] "), first.strip("'[] "))
        else:
            ticks = self.numbers(column)
        known = ~np.isnan(ticks)
        run = np.r_[self._last, ticks[known]]
        jumps = np.zeros(len(run) - 1)
        for at in np.flatnonzero(np.diff(run) < 0):
            jumps[at] = self._wrap(run[at], run[at + 1])
        unwrapped = np.full(len(ticks), np.nan)
        unwrapped[known] = run[1:] + self._offset + jumps.cumsum()
        self._last, self._offset = run[-1], self._offset + jumps.sum()
        return unwrapped

    def _wrap(self, before: float, after: float) -> float:
        if self.counts_samples:  # one that starts again in mid-range has lost samples
            period = 2.0 ** math.ceil(math.log2(abs(before) + 1))
            return period if after + period > before else before - after + 2 * GAP_STEPS
        periods = (3600, DAY) if self.in_seconds else (DAY, 1000 * DAY, 2**16, 2**24, 2**32)
        for period in periods:
            share = 0.5 if self.in_seconds and period == DAY else WRAP_SHARE
            if before < period and after + period - before <= share * period:
                return period
        raise ValueError(f"its time runs backwards after {before:.15g}")

    def _seconds(self, texts: pd.Series, first: str) -> np.ndarray:
        if re.match(r"\d{4}-\d\d-\d\d[ T][^A-Y]*$", first, re.IGNORECASE):
            dates = pd.to_datetime(texts.str.replace(",", "."), format="ISO8601", utc=True, errors="coerce")
            seconds = (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(np.float64)
        else:
            parts = texts.str.extract(CLOCK)
            parts[3] = parts[3].str.replace("[,:]", ".", regex=True)
            days, hours, minutes, seconds = (
                parts[[0, 1, 2, 3]].astype("Float64").to_numpy(np.float64, na_value=np.nan).T
            )
            half_day = parts[4].fillna("").str.upper().to_numpy(str)
            hours = np.where(half_day == "", np.nan_to_num(hours), hours % 12 + 12 * (half_day == "PM"))
            seconds = seconds + 60 * minutes + 3600 * hours + DAY * np.nan_to_num(days)
            if CLOCK.sub("", first).strip():
                seconds += self._day_starts(texts.fillna("").str.replace(CLOCK, "", regex=True).str.strip())
        if (wrong := texts[np.isnan(seconds) & (texts.fillna("") != "").to_numpy(bool)]).size:
            raise ValueError(f"times like {wrong.iloc[0]!r} are not numbers, h:mm:ss or dates")
        return seconds

    def _day_starts(self, dates: pd.Series) -> np.ndarray:
        """01/02 may be in January or February, so each new date is taken for the next day. Windows need no more."""
        codes, distinct = pd.factorize(dates)
        days = [self._dates.setdefault(date, len(self._dates)) if date else 0 for date in distinct]
        return UNIX_TIMES[0] + DAY * np.array(days)[codes]


GAP_STEPS = 3.5  # rounding and jitter stretch a step to two or three times its usual length; more is a gap
STEADY = 0.1  # steps this near their median are those of a sample clock, where one missing row shows
STEADY_SHARE = 0.98
PACE_STEPS = 64  # in a stretch whose own rate is measured
PACE_TOLERANCE = 0.05  # a crystal drifts by far less


class Timing:
    """The usual step between rows, the first and last time, and the time of each row that follows a gap.

    Times may be rounded and repeat, so the step is all time over all rows, gaps apart, and a step is judged by the
    number of rows that shared the time before it.
    """

    def __init__(self, *, exact: bool = False) -> None:
        self.exact = exact
        self.gaps: dict[int, float] = {}
        self.start = self.end = np.nan
        self._rows = self._seen = self._last_row = 0
        self._span = 0.0
        self._paces: list[float] = []

    @property
    def changes_rate(self) -> bool:
        return bool(self._paces) and max(self._paces) > (1 + PACE_TOLERANCE) * min(self._paces)

    @property
    def step(self) -> float:
        """0 if the time never changes. Where the rate changes, that of the fastest stretch."""
        return min(self._paces) if self.changes_rate else self._span / max(self._rows, 1)

    def add(self, times: np.ndarray) -> None:
        if not len(times):
            return
        first = not self._seen
        if first:
            self.start = self.end = float(times[0])
        changes = np.flatnonzero(np.diff(times, prepend=self.end))
        at, ticks = np.r_[self._last_row, self._seen + changes], np.r_[self.end, times[changes]]
        steps, counts = np.diff(ticks), np.diff(at)
        if len(steps):
            gap = self._gaps_among(steps, counts)
            self.gaps.update(zip(at[1:][gap].tolist(), ticks[1:][gap].tolist(), strict=True))
            measured = ~gap
            measured[0] &= not (first and counts[0] < np.median(counts) - 1)  # it began within a rounded second
            self._rows, self._span = self._rows + counts[measured].sum(), self._span + steps[measured].sum()
            plain = np.where(gap | (counts > 1), np.nan, steps)
            stretches = plain[: len(plain) // PACE_STEPS * PACE_STEPS].reshape(-1, PACE_STEPS)
            paces = stretches.mean(1)[np.ptp(stretches, axis=1) <= 2 * STEADY * stretches.mean(1)]
            self._paces += [paces.min(), paces.max()] if len(paces) else []
        self._last_row, self.end, self._seen = at[-1], float(ticks[-1]), self._seen + len(times)

    def _gaps_among(self, steps: np.ndarray, counts: np.ndarray) -> np.ndarray:
        usual, median = self._span / self._rows if self._rows else np.median(steps / counts), np.median(steps)
        long = steps > 1.5 * median
        gap = long & (steps / counts > GAP_STEPS * usual)
        # A step of one in the last digit may be a rounded one, and its double no missing row.
        rounded = abs(math.log10(median) - round(math.log10(median))) < 1e-3
        steady = (counts == 1).all() and (np.abs(steps - median) <= STEADY * median).mean() >= STEADY_SHARE
        if self.exact or (steady and not rounded):
            gap |= long & (steps + np.r_[steps[1:], median] > 2.5 * median)  # a late row is followed by an early one
        return gap
