"""Signals as delimited text, gzipped or not: a column a channel, and a time column unless the config gives the rate."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from jepaflow.configs.signals import SignalsConfig
from jepaflow.tasks.data.files.dialect import (
    HEAD_BYTES,
    MISSING,
    TIME_HEADING,
    clean,
    encoding_of,
    heading_key,
    numbers,
    open_text,
    rows_of,
    seconds_per_unit,
    separator_of,
)
from jepaflow.tasks.data.labels.tables import TITLE_ROWS
from jepaflow.tasks.data.modality import Unusable
from jepaflow.tasks.data.signals.recording import Recording, Stream, check_length, find_channel, missing

CHUNK_ROWS = 200_000
EPOCH_SECONDS = 1e8  # a first time past this is a date, and the record then counts from 0
GAP_STEPS = 3.5  # rounding and jitter stretch a step to two or three times its usual length; more is a gap
WHOLE_RATE_TOLERANCE = 5e-4  # a measured rate this near a whole number is that number


@dataclass(frozen=True)
class Text:
    """How a file is written. `skip` counts the lines above the samples."""

    path: Path
    encoding: str
    separator: str
    decimal: str
    headings: list[str]
    skip: int

    def chunks(self, places: list[int]) -> Iterator[pd.DataFrame]:
        with open_text(self.path, self.encoding) as file:
            for _ in range(self.skip):
                file.readline()
            yield from pd.read_csv(
                file,
                sep=self.separator,
                decimal=self.decimal,
                names=range(len(self.headings)),
                usecols=sorted(set(places)),
                index_col=False,
                skipinitialspace=True,
                comment="#",
                low_memory=False,
                chunksize=CHUNK_ROWS,
            )

    def values(self, column: pd.Series) -> np.ndarray:
        if pd.api.types.is_numeric_dtype(column):
            return column.to_numpy(np.float64)
        codes, distinct = pd.factorize(column)
        texts = [clean(str(text)) for text in distinct]
        values = numbers(texts, self.decimal)
        for text, value in zip(texts, values, strict=True):
            if np.isnan(value) and text.casefold() not in MISSING and "inf" not in text.casefold():
                raise ValueError(f"{text!r} in {self.headings[column.name]!r} is not a number")
        return np.append(values, np.nan)[codes]

    def seconds(self, column: pd.Series) -> np.ndarray:
        first = next(iter(column.dropna()), "")
        if not isinstance(first, str) or ":" not in first:
            return self.values(column) * seconds_per_unit(self.headings[column.name])
        texts = column.str.strip("'[] ").str.replace(",", ".")
        if re.fullmatch(r"[\d:.,]+", first.strip("'[] ")):  # m:ss or h:mm:ss
            texts = texts.where(texts.str.count(":") != 1, "0:" + texts)
            return pd.to_timedelta(texts).dt.total_seconds().to_numpy(np.float64)
        try:
            elapsed = pd.to_datetime(texts, format="ISO8601", utc=True) - pd.Timestamp(0, tz="UTC")
            return elapsed.dt.total_seconds().to_numpy(np.float64)
        except ValueError:
            raise ValueError(f"times like {first!r} are not seconds, h:mm:ss or ISO 8601 dates") from None


def read(path: Path, config: SignalsConfig) -> Recording:
    text = _sniff(path, config)
    time = next((at for at, name in enumerate(text.headings) if TIME_HEADING.fullmatch(heading_key(name))), None)

    def pieces(places: list[int], rate: float, start: float, gaps: dict[int, float]) -> Iterator[list[np.ndarray]]:
        row = filled = 0
        waiting = sorted(gaps.items(), reverse=True)
        for chunk in text.chunks(places if time is None else [time, *places]):
            timed = slice(None) if time is None else ~np.isnan(text.seconds(chunk[time]))
            values = np.stack([text.values(chunk[place])[timed] for place in places])
            while waiting and waiting[-1][0] < row + values.shape[1]:
                gap_row, resumes = waiting.pop()
                yield list(values[:, : gap_row - row])
                values, row = values[:, gap_row - row :], gap_row
                count = max(1, round((resumes - start) * rate) - row - filled)
                yield from missing([count] * len(places))
                filled += count
            yield list(values)
            row += values.shape[1]

    def opened(places: list[int]) -> Stream:
        if time is None and not config.csv_rate:
            raise Unusable("it has no time column; give its rate as data.signals.csv_rate")
        rate, start, gaps = config.csv_rate or 0.0, 0.0, dict[int, float]()
        if time is not None:
            measured, start, gaps = _timing(text.seconds(chunk[time]) for chunk in text.chunks([time]))
            if rate and not 0.5 < measured / rate < 2:  # the column counts in another unit, so it tells nothing
                start, gaps = 0.0, {}
            rate = rate or measured
            check_length((max(gaps.values(), default=start) - start) * rate)
        own_clock = start if abs(start) < EPOCH_SECONDS else 0.0
        return Stream([rate] * len(places), pieces(places, rate, start, gaps), own_clock)

    return Recording(text.headings, opened)


def _sniff(path: Path, config: SignalsConfig) -> Text:
    encoding = config.encoding or encoding_of(path)
    with open_text(path, encoding) as file:
        head = file.read(HEAD_BYTES)
    if "\0" in head:
        raise ValueError("it is not text")
    separator = separator_of(head)
    lines = islice(head.split("\n"), 10 * TITLE_ROWS)
    rows = [[clean(cell) for cell in next(rows_of(io.StringIO(line), separator, strict=False), [])] for line in lines]

    def is_data(cells: list[str]) -> bool:
        return 2 * sum(bool(re.match(r"['\[]*[-+−]?[.,]?\d|nan$", cell.lower())) for cell in cells) > sum(
            map(bool, cells)
        )

    def worth(place: int) -> tuple[int, int]:
        found = [find_channel(signal, rows[place], getattr(config, signal)) for signal in ("ecg", "ppg")]
        return len(set(found) - {None}), sum(map(bool, rows[place]))

    candidates = [place for place, cells in enumerate(rows) if any(cells) and not is_data(cells)]
    if not candidates:
        raise Unusable("it has no header that names its channels")
    header = max(candidates, key=worth)
    data = next((place for place in range(header + 1, len(rows)) if is_data(rows[place])), header + 1)
    commas = any(re.fullmatch(r"[-+−]?\d*,\d+([eE].*)?", cell) for cells in rows[data:] for cell in cells)
    headings = [heading.strip("'# ") for heading in rows[header]]
    if wide := [cells for cells in rows[data:-1] if is_data(cells) and any(cells[len(headings) :])]:
        raise ValueError(f"a row has {len(wide[0])} cells and the header {len(headings)}, so its channels are in doubt")
    return Text(path, encoding, separator, "," if commas else ".", headings, data)


def _timing(chunks: Iterator[np.ndarray]) -> tuple[float, float, dict[int, float]]:
    """The rate, the first time, and the time of each row that follows a gap.

    Times may be rounded and repeat, so the rate is all rows over all time, gaps apart, and a step is judged by the
    number of rows that shared the time before it.
    """
    gaps: dict[int, float] = {}
    rows, seconds, seen, start = 0, 0.0, 0, 0.0
    last_row, last_time = np.empty(0, np.int64), np.empty(0)
    for times in (times[~np.isnan(times)] for times in chunks):
        start = times[0] if len(times) and not seen else start
        changes = np.flatnonzero(np.diff(times, prepend=last_time[0] if len(last_time) else np.nan) != 0)
        at, ticks = np.r_[last_row, seen + changes], np.r_[last_time, times[changes]]
        steps, counts = np.diff(ticks), np.diff(at)
        if (steps < 0).any():
            raise ValueError(f"its time runs backwards after {ticks[np.argmax(steps < 0)]:g} s")
        if len(steps):
            usual = seconds / rows if rows else np.median(steps / counts)
            gap = (steps / counts > GAP_STEPS * usual) & (steps > 1.5 * np.median(steps))
            gaps.update(zip(at[1:][gap].tolist(), ticks[1:][gap].tolist(), strict=True))
            rows, seconds = rows + counts[~gap].sum(), seconds + steps[~gap].sum()
        last_row, last_time, seen = at[-1:], ticks[-1:], seen + len(times)
    rate = rows / seconds if seconds else 0.0
    return float(round(rate) if abs(rate - round(rate)) <= WHOLE_RATE_TOLERANCE * rate else rate), float(start), gaps
