"""Signals as delimited text, gzipped or not: a column a channel, and a time column unless the config gives the rate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from jepaflow.configs.signals import SignalsConfig
from jepaflow.tasks.data.modality import Unusable
from jepaflow.tasks.data.signals.csv_clock import Ticks, Timing, unit_of
from jepaflow.tasks.data.signals.csv_columns import Text, sniff
from jepaflow.tasks.data.signals.recording import Recording, Stream, check_length, missing

CHUNK_ROWS = 200_000
SURVEYED_ROWS = 1_000
EPOCH_SECONDS = 1e8  # a first time past this is a date, and the record then counts from 0
WHOLE_RATE_TOLERANCE = 5e-4  # a measured rate this near a whole number is that number
MIN_EMPTY_RUNS = 5  # fewer show no pattern


@dataclass
class Track:
    """Channels that are sampled together. Without a `clock`, rows are counted. `sparse` ones leave some rows empty."""

    text: Text
    clock: int | None
    sparse: bool
    places: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.counts_samples = self.clock is None or self.clock == self.text.counter
        self.timing = Timing(exact=self.counts_samples and not self.sparse)
        self.ticks = Ticks(self.text.values, counts_samples=self.counts_samples)
        self.unit = self.rate = 0.0

    def rows(self, chunk: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Its times [n] and values [channels, n] in the next chunk."""
        times = chunk.index.to_numpy(np.float64) if self.clock is None else self.ticks(chunk[self.clock])
        values = np.stack([self.text.values(chunk[place]) for place in self.places])
        own = ~np.isnan(times) & ~(self.sparse & np.isnan(values).all(0))
        return times[own], values[:, own]

    def samples(self, start: float, end: float) -> Iterator[np.ndarray]:
        """[channels, n] at its rate, from the record's `start` to its `end` in seconds, with NaN in gaps."""
        timing, done = self.timing, 0
        last: tuple[np.ndarray, np.ndarray] | None = None

        def gap(count: int) -> Iterator[np.ndarray]:
            nonlocal done
            done += count
            return map(np.stack, missing([count] * len(self.places)))

        yield from gap(int((timing.start * self.unit - start) * self.rate))
        for times, values, after_gap in self._stretches():
            places = (times * self.unit - start) * self.rate
            if after_gap:
                yield from gap(max(1, round(places[0]) - done))
            if timing.changes_rate:
                if last and not after_gap:
                    places, values = np.r_[last[0], places], np.column_stack([last[1], values])
                last, grid = (places[-1:], values[:, -1]), np.arange(done, math.floor(places[-1] + 1e-6) + 1)
                values = np.stack([np.interp(grid, places, channel) for channel in values])
            done += values.shape[1]
            yield values
        yield from gap(max(0, int((end - timing.end * self.unit) * self.rate)))

    def _stretches(self) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
        self.ticks = Ticks(self.text.values, counts_samples=self.counts_samples)
        gaps, row = np.array(list(self.timing.gaps), np.int64), 0
        for times, values in map(self.rows, self.text.chunks([self.clock, *self.places], CHUNK_ROWS)):
            cuts = gaps[(row < gaps) & (gaps < row + len(times))] - row
            for begin, stop in pairwise([0, *cuts, len(times)]) if len(times) else ():
                yield times[begin:stop], values[:, begin:stop], row + begin in self.timing.gaps
            row += len(times)


def read(path: Path, config: SignalsConfig) -> Recording:
    text = sniff(path, config)

    def opened(places: list[int]) -> Stream:
        tracks, remarks = _tracks(text, places, config)
        timed = [track for track in tracks if track.timing.step]
        start = min(track.timing.start * track.unit for track in timed)
        end = max(track.timing.end * track.unit for track in timed)
        check_length((end - start) * max(track.rate for track in tracks))
        rates = {place: track.rate for track in tracks for place in track.places}
        own_clock = start if abs(start) < EPOCH_SECONDS and not tracks[0].counts_samples else 0.0
        return Stream([rates[place] for place in places], _in_step(tracks, places, start, end), own_clock, remarks)

    def estimated_rates() -> list[float | None]:
        places = [place for place in range(len(text.headings)) if place not in text.others]
        try:
            tracks = _tracks(text, places, config, SURVEYED_ROWS)[0] if places else []
        except (ValueError, Unusable):  # reading its samples will tell, if they are wanted
            tracks = []
        rates = {place: track.rate for track in tracks for place in track.places}
        return [rates.get(place) for place in range(len(text.headings))]

    return Recording(text.headings, opened, estimated_rates, text.others)


def _tracks(
    text: Text, places: list[int], config: SignalsConfig, most_rows: int | None = None
) -> tuple[list[Track], tuple[str, ...]]:
    """The channels with their rates and gaps, and what was guessed."""
    clocks = {place: text.clock_of(place) for place in places}
    if not config.csv_rate and {None, text.counter} & set(clocks.values()):
        named = f"no column {config.time!r}" if config.time else "no time column"
        raise Unusable(f"it has {named}; give its rate as data.signals.csv_rate, or name one as data.signals.time")
    found: dict[tuple[int | None, bytes], Track] = {}
    for number, chunk in enumerate(text.chunks([*clocks.values(), *places], most_rows or CHUNK_ROWS)):
        for place, clock in clocks.items() if number == 0 else ():
            empty = np.isnan(text.values(chunk[place]))
            sparse = _has_own_rate(empty)
            found.setdefault((clock, empty.tobytes() * sparse), Track(text, clock, sparse)).places.append(place)
        for track in found.values():
            track.timing.add(track.rows(chunk)[0])
        if most_rows:
            break
    tracks, remarks = list(found.values()), []
    if not tracks or not all(track.timing.step for track in tracks):
        raise Unusable("it has no two samples at different times")
    for clock in dict.fromkeys(clocks.values()):
        remarks += _set_rates([track for track in tracks if track.clock == clock], config)
    return tracks, tuple(remarks)


def _has_own_rate(empty: np.ndarray) -> bool:
    """Its cells fall empty all along, and at even distances. Those of lost samples are scattered."""
    runs = np.flatnonzero(empty[1:] & ~empty[:-1])
    if len(runs) < MIN_EMPTY_RUNS or 2 * np.ptp(runs) < np.ptp(np.flatnonzero(~empty)):
        return False
    return bool(np.quantile(np.diff(runs), 0.9) <= 2 * np.median(np.diff(runs)))


def _set_rates(tracks: list[Track], config: SignalsConfig) -> list[str]:
    """For tracks that share a clock. Valid times outrank `csv_rate`, which may be meant for other files."""
    fastest = min(tracks, key=lambda track: track.timing.step)
    text, clock, step = fastest.text, fastest.clock, fastest.timing.step
    unit: float | None
    if fastest.counts_samples:
        unit, how = None, "taken to count samples"
    elif fastest.ticks.in_seconds:
        unit, how = 1.0, "as times of day or durations"
    else:
        unit, how = unit_of(text.headings[clock or 0], fastest.timing.start, step, config)
    for track in tracks:
        track.unit = unit or 1 / (config.csv_rate or 1) / (1 if fastest.counts_samples else step)
        rate = 1 / (track.timing.step * track.unit)
        near = [round(rate), *filter(None, [config.csv_rate])]
        track.rate = float(next((each for each in near[::-1] if abs(rate - each) <= WHOLE_RATE_TOLERANCE * rate), rate))
    rates = " and ".join(dict.fromkeys(f"{track.rate:.4g}" for track in tracks))
    if clock is None:
        return [f"Times: none, so {rates} Hz by data.signals.csv_rate"]
    remarks = [f"Times: the column {text.headings[clock]!r}, {how}, at {rates} Hz"]
    if unit and config.csv_rate and not math.isclose(fastest.rate, config.csv_rate, rel_tol=0.01):
        remarks.append("Times: they give another rate than data.signals.csv_rate, and are followed")
    if any(track.timing.changes_rate for track in tracks):
        remarks.append("Times: the rate changes within the file, so samples are placed by their times")
    return remarks


def _in_step(tracks: list[Track], places: list[int], start: float, end: float) -> Iterator[list[np.ndarray]]:
    """Always from the track that is furthest behind, so that none piles up in memory."""
    sources = [track.samples(start, end) for track in tracks]
    reached = dict.fromkeys(range(len(tracks)), 0.0)
    while reached:
        behind = min(reached, key=reached.__getitem__)
        if (values := next(sources[behind], None)) is None:
            del reached[behind]
            continue
        reached[behind] += values.shape[1] / tracks[behind].rate
        own = dict(zip(tracks[behind].places, values, strict=True))
        yield [own.get(place, np.empty(0)) for place in places]
