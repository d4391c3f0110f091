"""How a CSV file of signals is written, and what its columns hold, from its first lines."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from jepaflow.configs.signals import SignalsConfig
from jepaflow.tasks.data.files.dialect import (
    HEAD_BYTES,
    MISSING,
    clean,
    encoding_of,
    numbers,
    open_text,
    rows_of,
    separator_of,
)
from jepaflow.tasks.data.labels.tables import TITLE_ROWS
from jepaflow.tasks.data.modality import Unusable
from jepaflow.tasks.data.signals.channels import KINDS, named_channel, usual_channels
from jepaflow.tasks.data.signals.csv_clock import COUNTER_HEADING, time_rank, words_of

NUMERIC = re.compile(r"['\[]*[-+−]?[.,]?\d|nan$")
COUNTING_SHARE = 0.9  # of a counter's steps are the same; it may wrap or skip in the rest
MIN_ROWS = 16  # fewer show nothing about a column


@dataclass(frozen=True)
class Text:
    """`skip` counts the lines above the samples. `times` are the columns of times, the likeliest first.

    Without any, `counter` numbers the samples, if a column does. `others` are all columns that hold no signal.
    """

    path: Path
    encoding: str
    separator: str
    decimal: str
    headings: list[str]
    skip: int
    times: list[int]
    counter: int | None
    others: frozenset[int]

    def clock_of(self, place: int) -> int | None:
        """A channel's own time column, as in `ecg_time,ecg,ppg_time,ppg` or `time,ecg,time,ppg`; else the file's."""
        if not self.times:
            return self.counter
        name = set(words_of(self.headings[place]).split())
        own = [time for time in self.times if name & set(words_of(self.headings[time]).split()) & KINDS.keys()]
        repeated = [time for time in self.times if time < place and self.headings[time] == self.headings[self.times[0]]]
        return (own or repeated[-1:] or self.times)[0]

    def chunks(self, places: Sequence[int | None], rows: int) -> Iterator[pd.DataFrame]:
        with open_text(self.path, self.encoding) as file:
            for _ in range(self.skip):
                file.readline()
            yield from pd.read_csv(
                file,
                sep=self.separator,
                decimal=self.decimal,
                names=range(len(self.headings)),
                usecols=sorted({place for place in places if place is not None}),
                index_col=False,
                skipinitialspace=True,
                comment="#",
                low_memory=False,
                chunksize=rows,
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


def sniff(path: Path, config: SignalsConfig) -> Text:
    encoding = config.encoding or encoding_of(path)
    with open_text(path, encoding) as file:
        head = file.read(HEAD_BYTES)
    if "\0" in head:
        raise ValueError("it is not text")
    separator = separator_of(head)
    lines = islice(head.split("\n"), 10 * TITLE_ROWS)
    rows = [[clean(cell) for cell in next(rows_of(io.StringIO(line), separator, strict=False), [])] for line in lines]

    def worth(place: int) -> tuple[int, int]:
        return _groups_named(rows[place], config), sum(map(bool, rows[place]))

    candidates = [place for place, cells in enumerate(rows) if any(cells) and not _is_data(cells)]
    if not candidates:
        raise Unusable("it has no header that names its channels")
    header = max(candidates[: 2 * TITLE_ROWS], key=worth)
    data = next((place for place in range(header + 1, len(rows)) if _is_data(rows[place])), header + 1)
    commas = any(re.fullmatch(r"[-+−]?\d*,\d+([eE].*)?", cell) for cells in rows[data:] for cell in cells)
    decimal, headings = "," if commas else ".", [heading.strip("'# ") for heading in rows[header]]
    body = [cells for cells in rows[data:-1] if _is_data(cells)]
    if wide := [cells for cells in body if any(cells[len(headings) :])]:
        raise ValueError(f"a row has {len(wide[0])} cells and the header {len(headings)}, so its channels are in doubt")
    columns = [[cells[at] for cells in body if at < len(cells) and cells[at]] for at in range(len(headings))]
    return Text(path, encoding, separator, decimal, headings, data, *_roles(headings, columns, decimal, config))


def _is_data(cells: list[str]) -> bool:
    return 2 * sum(bool(NUMERIC.match(cell.lower())) for cell in cells) > sum(map(bool, cells))


def _groups_named(cells: list[str], config: SignalsConfig) -> int:
    named = [named_channel(names, cells) is not None for group in config.groups.values() for names in group]
    return sum(named) + sum(bool(usual_channels(group, cells)) for group in KINDS if group not in config.groups)


def _roles(
    headings: list[str], columns: list[list[str]], decimal: str, config: SignalsConfig
) -> tuple[list[int], int | None, frozenset[int]]:
    """`Text.times`, `counter` and `others`, from each column's heading and first cells."""
    values = [numbers(cells, decimal) for cells in columns]
    ranks = {place: rank for place, rank in enumerate(map(time_rank, headings)) if rank is not None}
    constant = {place for place, cells in enumerate(columns) if len(set(cells)) == 1 and len(cells) >= MIN_ROWS}
    # A loose name may be that of a measurement, such as `transit time`, which also falls.
    times = [place for place, rank in ranks.items() if rank == 0 or _rises(columns[place], values[place])]
    times.sort(key=lambda place: (place in constant, ranks[place]))
    if config.time and (named := named_channel([config.time], headings)) is not None:
        times = [named]
    steps = {place: step for place, column in enumerate(values) if (step := _counting_step(column))}
    counters = [place for place in steps if steps[place] == 1 and COUNTER_HEADING.fullmatch(words_of(headings[place]))]
    words = {place for place, column in enumerate(values) if 2 * np.isnan(column).sum() > len(column)}
    words = {place for place in words if not MISSING.issuperset(map(str.casefold, columns[place]))}
    others = {*ranks, *times, *steps, *words}
    for group in KINDS:  # a code that is named after its sensor; a lead of its own name may just be off at first
        members = [place for place in usual_channels(group, headings) if place not in others]
        if not constant.issuperset(members):
            others |= {place for place in constant.intersection(members) if len(words_of(headings[place]).split()) > 1}
    return times, counters[0] if counters and not times else None, frozenset(others)


def _rises(cells: list[str], values: np.ndarray) -> bool:
    if cells and ":" in cells[0]:
        return len(set(cells)) > 1
    steps = np.diff(values)
    return bool((steps > 0).any() and (steps >= 0).mean() >= COUNTING_SHARE)


def _counting_step(values: np.ndarray) -> float:
    """What a counter adds in each row; 0 for any other column."""
    steps = np.diff(values[~np.isnan(values)])
    if len(steps) < MIN_ROWS or (step := float(np.median(steps))) <= 0:
        return 0.0
    return step if np.isclose(steps, step, rtol=1e-6, atol=0).mean() >= COUNTING_SHARE else 0.0
