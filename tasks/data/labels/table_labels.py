"""Labels from a table: for a whole file or record, for a span of its time, or measured along it."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from jepaflow.configs.data import LabelsConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import listed
from jepaflow.tasks.data.files.dialect import (
    MISSING,
    TIME_HEADING,
    check_points,
    heading_key,
    numbers,
    seconds_per_unit,
)
from jepaflow.tasks.data.labels.found import Found
from jepaflow.tasks.data.labels.matching import Match
from jepaflow.tasks.data.labels.multi_label import join_one_hot, split_findings
from jepaflow.tasks.data.labels.tables import FILE_COLUMN, ID_HEADING, Table
from jepaflow.tasks.data.labels.targets import Column, categories, one_spelling, respelled_note

CLASS_HEADING = re.compile(r"(\w+ )?(labels?|class|category)( id)?")
NOT_A_LABEL = re.compile(r"unnamed \d+( \d+)?|index|split|fold|(patient|subject|slide|case)( ?id)?")
REMARKS = re.compile(r"remarks?|notes?|comments?|(\w+ )?date|date .*")
DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|[A-Za-z]{3})[-/. ]\d{4})([ T].*)?")
MAX_CLASS_CODE = 20  # small whole numbers from 0 or 1 upward are codes or grades, larger ones are measurements
MAX_FREE_TEXT_CLASSES = 50  # more different texts than this, and hardly any twice, are remarks or ids
TOLERANCE_SECONDS = 1e-6


def table_labels(
    table: Table, match: Match, config: LabelsConfig, found: Found, group_column: str | None
) -> tuple[dict[str, Column], list[str]]:
    """Each label's value for each sample, and notes."""
    time = config.time or _time_column(table, config, found)
    if (time or config.span) and found.start_seconds is None:
        raise InputError("data.labels: `time` and `span` are for recordings, and these are images.")
    edges = [time] if time else [edge for edge in config.span or () if isinstance(edge, str)]
    edges = [table.heading(edge, "data.labels.time" if time else "data.labels.span") for edge in edges]
    times = [_seconds(table, heading, config) for heading in edges]
    if config.span and not times:
        times = [np.full(len(table.columns[match.id_column]), float(edge)) for edge in config.span]
    kinds = {table.heading(name, "data.labels.kinds"): kind for name, kind in config.kinds.items()}
    labels: dict[str, Column] = {}
    notes: list[str] = []
    kept_apart = set(kinds)
    for heading in _label_headings(table, config, {FILE_COLUMN, match.id_column, group_column, *edges}, notes):
        cells = [""] * len(table.columns[heading])
        for row in (row for rows in match.rows.values() for row in rows):
            cells[row] = table.columns[heading][row]
        findings = {} if heading in kinds else split_findings(heading, cells, {*table.columns, *labels}, notes)
        kept_apart.update(findings)
        for name, column in (findings or _one_label(table, heading, cells, kinds.get(heading), config, notes)).items():
            values, conflicting = _by_time(column, match, times, found) if times else _by_name(column, match, found)
            labels[name] = Column(values, column.classes)
            if conflicting:
                notes.append(f"Labels: rows disagree on {name!r}, which is left out for {listed(conflicting)}")
    if all(np.isnan(column.values).all() for column in labels.values()):
        why = "no window lies within its times" if times else f"its columns are {listed(table.columns, 8)}"
        raise InputError(f"{table.path}: gives no sample a label: {'; '.join([why, *notes])}. Check data.labels.")
    return join_one_hot(labels, kept_apart, notes), notes


def _one_label(
    table: Table, heading: str, cells: list[str], kind: str | None, config: LabelsConfig, notes: list[str]
) -> dict[str, Column]:
    try:
        if not config.decimal and kind != "classification":
            check_points(list(dict.fromkeys(cells)), table.separator)
        column = as_column(heading, cells, kind, config.decimal, notes)
    except ValueError as error:
        raise InputError(f"{table.path}: in {heading!r}, {error}. Set data.labels.decimal.") from error
    if not config.columns and _is_free_text(column):
        notes.append(f"Labels: {heading!r} is not used, since nearly every row has its own value")
        return {}
    return {heading: column}


def as_column(heading: str, cells: Sequence[str], kind: str | None, decimal: str | None, notes: list[str]) -> Column:
    """Text, 0/1 and small codes are classes; other numbers are measurements. `kind` overrules that."""
    missing = MISSING - {"-", "--", "–"} if "+" in cells else MISSING  # beside a plus, a dash is a negative
    counts = Counter(cell for cell in cells if cell.casefold() not in missing)
    parsed = dict(zip(counts, numbers(list(counts), decimal).tolist(), strict=True))
    words = [text for text, value in parsed.items() if np.isnan(value)]
    values = np.unique([value for value in parsed.values() if not np.isnan(value)])
    padded = {parsed[text]: text for text in sorted(counts) if re.fullmatch(r"0[0-9]+", text)}
    if kind is None:
        mostly_numbers = len(values) > len(words) and not padded
        kind = "regression" if mostly_numbers and not _are_codes(heading, values) else "classification"
    if kind == "regression":
        if words:
            notes.append(f"Labels: in {heading!r}, these are no numbers and count as missing: {listed(words)}")
        return Column(np.array([parsed.get(cell, np.nan) for cell in cells], np.float64))
    spelling = one_spelling(Counter({text: counts[text] for text in words}))
    notes += respelled_note(spelling, repr(heading))
    spelling |= {text: padded.get(value, f"{value:.15g}") for text, value in parsed.items() if not np.isnan(value)}
    return categories([spelling.get(cell) for cell in cells])


def _are_codes(heading: str, values: np.ndarray) -> bool:
    if (values != np.rint(values)).any():
        return False
    small = -1 <= values[0] <= 1 and values[-1] <= MAX_CLASS_CODE
    return bool(small or CLASS_HEADING.fullmatch(heading_key(heading)))


def _is_free_text(column: Column) -> bool:
    count = len(column.classes or ())
    return count > MAX_FREE_TEXT_CLASSES and count > 0.9 * int(np.count_nonzero(~np.isnan(column.values)))


def _label_headings(table: Table, config: LabelsConfig, taken: set[str | None], notes: list[str]) -> list[str]:
    if config.columns:
        return [table.heading(name, "data.labels.columns") for name in config.columns]
    rest = [heading for heading in table.columns if heading not in taken]
    passed = [h for h in rest if NOT_A_LABEL.fullmatch(heading_key(h)) or ID_HEADING.fullmatch(heading_key(h))]
    if named := [heading for heading in passed if not heading_key(heading).startswith("unnamed")]:
        notes.append(
            f"Labels: not taken for labels: {listed(named)}. If one is a patient or slide, set data.group to it"
        )
    kept = [heading for heading in rest if heading not in passed]
    if remarks := [heading for heading in kept if _is_date_or_remark(heading, table.columns[heading])]:
        notes.append(f"Labels: taken for dates or remarks: {listed(remarks)}. To use one, set data.labels.columns")
    kept = [heading for heading in kept if heading not in remarks]
    return sorted(kept, key=lambda heading: not CLASS_HEADING.fullmatch(heading_key(heading)))


def _is_date_or_remark(heading: str, cells: list[str]) -> bool:
    given = {cell for cell in cells if cell.casefold() not in MISSING}
    dated = bool(given) and all(map(DATE.fullmatch, given))
    return dated or bool(REMARKS.fullmatch(heading_key(heading)))


def _time_column(table: Table, config: LabelsConfig, found: Found) -> str | None:
    if config.span or found.start_seconds is None or FILE_COLUMN not in table.columns:
        return None
    return next((heading for heading in table.columns if TIME_HEADING.fullmatch(heading_key(heading))), None)


def _seconds(table: Table, heading: str, config: LabelsConfig) -> np.ndarray:
    cells = table.columns[heading]
    distinct = list(dict.fromkeys(cells))
    try:
        parsed = dict(zip(distinct, numbers(distinct, config.decimal), strict=True))
    except ValueError as error:
        raise InputError(f"{table.path}: in {heading!r}, {error}. Set data.labels.decimal.") from error
    if wrong := [text for text in distinct if np.isnan(parsed[text]) and text.casefold() not in MISSING]:
        raise InputError(f"{table.path}: in {heading!r}, {wrong[0]!r} is not a number of seconds.")
    return np.array([parsed[cell] for cell in cells]) * seconds_per_unit(heading)


def _by_name(column: Column, match: Match, found: Found) -> tuple[np.ndarray, list[str]]:
    """The value for each sample, and the names whose rows contradict each other."""
    values, conflicting = np.full(len(found.names), np.nan), []
    cells = column.values.tolist()
    for place, rows in match.rows.items():
        given = {cells[row] for row in rows if not np.isnan(cells[row])}
        values[place] = min(given) if len(given) == 1 else np.nan
        conflicting += [found.names[place]] if len(given) > 1 else []
    return values[found.name_of], conflicting


def _by_time(column: Column, match: Match, times: list[np.ndarray], found: Found) -> tuple[np.ndarray, list[str]]:
    """The same for windows. `times` holds each row's time, or its span's start and end."""
    assert found.start_seconds is not None
    values, conflicting = np.full(len(found.name_of), np.nan), []
    order = np.lexsort((found.start_seconds, found.name_of))
    bounds = np.searchsorted(found.name_of[order], np.arange(len(found.names) + 1))
    known = ~np.isnan(column.values + sum(times))
    for place, every_row in match.rows.items():
        windows, rows = order[bounds[place] : bounds[place + 1]], np.array(every_row)[known[every_row]]
        starts, given = found.start_seconds[windows], column.values[rows]
        if len(times) == 1:
            values[windows] = _along(starts, found.window_seconds, times[0][rows], given, column.classes is None)
        else:
            values[windows], clash = _within(starts, found.window_seconds, times[0][rows], times[1][rows], given)
            conflicting += [found.names[place]] if clash else []
    return values, conflicting


def _along(starts: np.ndarray, length: float, times: np.ndarray, given: np.ndarray, average: bool) -> np.ndarray:
    """The mean of the rows in each window, or their class if it does not change."""
    order = np.argsort(times, kind="stable")
    times, given = times[order], given[order]
    first, last = (np.searchsorted(times, edge - TOLERANCE_SECONDS) for edge in (starts, starts + length))
    filled, values = last > first, np.full(len(starts), np.nan)
    first, last = first[filled], last[filled]
    if average:
        sums = np.r_[0, np.cumsum(given)]
        values[filled] = (sums[last] - sums[first]) / (last - first)
    else:
        changes = np.r_[0, np.cumsum(np.diff(given) != 0)]
        values[filled] = np.where(changes[last - 1] == changes[first], given[first], np.nan)
    return values


def _within(
    starts: np.ndarray, length: float, begins: np.ndarray, ends: np.ndarray, given: np.ndarray
) -> tuple[np.ndarray, bool]:
    """The value of the span that holds all of each window, and whether spans contradict each other."""
    low, high = np.full((2, len(starts)), np.nan)
    firsts = np.searchsorted(starts, begins - TOLERANCE_SECONDS)
    lasts = np.searchsorted(starts, ends - length + TOLERANCE_SECONDS)
    for held, value in zip(map(slice, firsts, lasts), given, strict=True):
        low[held], high[held] = np.fmin(low[held], value), np.fmax(high[held], value)
    return np.where(low == high, low, np.nan), bool((low < high).any())
