"""EDF and BDF, through edfio. It loads BDF only whole, so it is handed a few minutes of data records at a time."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from jepaflow.configs.signals import SignalsConfig
from jepaflow.tasks.data.signals.recording import PIECE_SECONDS, Recording, Stream, check_length, missing, physio_module

# Places in the header, from the EDF specification. Each signal adds 256 bytes, field by field.
FIXED_BYTES, LABEL_BYTES, BYTES_BEFORE_LENGTHS = 256, 16, 216
KIND, RECORD_COUNT, RECORD_SECONDS, SIGNAL_COUNT = slice(192, 197), slice(236, 244), slice(244, 252), slice(252, 256)
ANNOTATIONS = ("EDF Annotations", "BDF Annotations")
ONSET = re.compile(rb"[-+][\d.]+")


def read(path: Path, config: SignalsConfig) -> Recording:
    edfio = physio_module("edfio")
    header, labels, lengths = _header(path)
    bdf, seconds = header[0] == 0xFF, float(header[RECORD_SECONDS])
    offsets = np.cumsum([0, *lengths]) * (3 if bdf else 2)
    ordinary = [place for place, label in enumerate(labels) if label not in ANNOTATIONS]
    clock = next((place for place, label in enumerate(labels) if label in ANNOTATIONS), None)

    def signals(records: np.ndarray) -> Any:
        content = header[: RECORD_COUNT.start] + b"%-8d" % len(records) + header[RECORD_COUNT.stop :]
        load = edfio.read_bdf if bdf else edfio.read_edf
        return load(content + records.tobytes(), header_encoding="latin-1").signals

    def onsets(records: np.ndarray, first: int) -> np.ndarray:
        """Only a discontinuous file says when each data record starts."""
        if clock is None or not header[KIND].endswith(b"+D"):
            return (first + np.arange(len(records))) * seconds
        stamps = [ONSET.match(record[offsets[clock] : offsets[clock + 1]].tobytes()) for record in records]
        if not all(stamps):
            raise ValueError("a data record does not say when it starts")
        return np.array([float(stamp[0]) for stamp in stamps if stamp])

    def pieces(places: list[int], rates: list[float]) -> Iterator[list[np.ndarray]]:
        step, first, origin, reached = max(1, int(PIECE_SECONDS / seconds)), 0, None, 0.0
        with path.open("rb") as file:
            file.seek(len(header))
            while len(content := file.read(min(step * offsets[-1], path.stat().st_size))) >= offsets[-1]:
                whole = len(content) // offsets[-1]  # a recorder that was cut off leaves part of a record
                records = np.frombuffer(content, np.uint8, whole * offsets[-1]).reshape(whole, -1)
                starts = onsets(records, first)
                origin = starts[0] if origin is None else origin
                breaks = 1 + np.flatnonzero(np.diff(starts) - seconds > 0.5 / max(rates))
                for begin, end in pairwise([0, *breaks, whole]):
                    start = starts[begin] - origin
                    check_length(start * max(rates))
                    yield from missing([max(0, round(start * rate) - round(reached * rate)) for rate in rates])
                    loaded = signals(records[begin:end])
                    yield [loaded[place].data for place in places]
                    reached = start + (end - begin) * seconds
                first += whole

    def all_rates() -> list[float]:
        return [lengths[place] / seconds for place in ordinary]

    def opened(places: list[int]) -> Stream:
        rates = [all_rates()[place] for place in places]
        return Stream(rates, pieces(places, rates))

    return Recording([labels[place] for place in ordinary], opened, all_rates)


def _header(path: Path) -> tuple[bytes, list[str], list[int]]:
    """The header, each signal's label, and its samples in a data record."""
    with path.open("rb") as file:
        header = file.read(FIXED_BYTES)
        if header[:1] not in (b"0", b"\xff") or not header[SIGNAL_COUNT].strip().isdigit():
            raise ValueError("it has no EDF or BDF header")
        count = int(header[SIGNAL_COUNT])
        fields = file.read(FIXED_BYTES * count)
    if len(fields) < FIXED_BYTES * count:
        raise ValueError("its header is truncated")
    labels = [fields[LABEL_BYTES * place :][:LABEL_BYTES].decode("latin-1").strip() for place in range(count)]
    lengths = [int(fields[BYTES_BEFORE_LENGTHS * count + 8 * place :][:8]) for place in range(count)]
    if min(lengths, default=1) < 1:
        raise ValueError("a signal has no samples")
    return header + fields, labels, lengths
