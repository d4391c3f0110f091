"""A WFDB record's header comments, or one of its annotation files, as the columns of a table."""

import re
from pathlib import Path

import numpy as np

from jepaflow.tasks.data.files.dialect import open_text
from jepaflow.tasks.data.signals.recording import physio_module

COMMENT = re.compile(r"<([^<>]+)>:?([^<]*)|^([^<:=]{1,60})[:=](.*)")  # `<age>: 51 <sex>: F`, or `Rhythm: Sinus.`
BEATS = frozenset("NLRBAaJSVrFejnE/fQ?")  # PhysioNet's beat annotation codes
RHYTHM = "+"
LIKELY_BPM = (20, 300)  # a longer pause is one in the annotations
MAX_SECONDS = 5_000_000  # there is a row for each


def is_wfdb(path: Path) -> bool:
    """Annotation files have any extension. They lie beside their header, and end in two zero bytes."""
    if (
        path.suffix == ".hea"
        or not path.with_suffix(".hea").is_file()
        or path.suffix in (".csv", ".tsv", ".txt", ".xlsx", ".gz")
    ):
        return path.suffix == ".hea"
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2))
        return file.read() == b"\0\0"


def wfdb_columns(path: Path, encoding: str | None) -> dict[str, list[str]]:
    return _comments(path, encoding) if path.suffix == ".hea" else _annotations(path)


def _comments(path: Path, encoding: str | None) -> dict[str, list[str]]:
    """One row. A key that stands twice has its values joined by `|`, and lines without a key are `comment 1` onward."""
    with open_text(path, encoding) as file:
        lines = [line.strip().lstrip("#").strip() for line in file if line.lstrip().startswith("#")]
    found: dict[str, list[str]] = {}
    plain = 0
    for line in filter(None, lines):
        pairs = [(match[1] or match[3], match[2] or match[4] or "") for match in COMMENT.finditer(line)]
        plain += not pairs
        for key, value in pairs or [(f"comment {plain}", line)]:
            if value := value.strip().removesuffix("."):
                found.setdefault(" ".join(key.split()), []).append(value)
    return {key: ["|".join(dict.fromkeys(values))] for key, values in found.items()}


def _annotations(path: Path) -> dict[str, list[str]]:
    """A row for each annotation and for each second. A `rhythm` or `symbol` holds until the next one does."""
    wfdb, record = physio_module("wfdb"), str(path.absolute().with_suffix(""))
    marks, header = wfdb.rdann(record, path.suffix[1:]), wfdb.rdheader(record)
    times, symbols = marks.sample / (marks.fs or header.fs), np.array(marks.symbol, str)
    notes = np.array([note.strip("\0 ") for note in marks.aux_note], str)
    end = max((header.sig_len or 0) / header.fs, times.max(initial=0))
    if end > MAX_SECONDS:
        raise ValueError(f"it spans {end:,.0f} s, past the limit of {MAX_SECONDS:,}")
    rows = np.union1d(times, np.arange(end))

    def held(where: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.append(values[where], "")[np.searchsorted(times[where], rows, "right") - 1]

    beats = np.unique(times[np.isin(symbols, list(BEATS))])
    bpm = np.full(len(rows), np.nan)
    bpm[np.searchsorted(rows, beats[1:])] = 60 / np.diff(beats)
    return {
        "time": [f"{time:.6f}" for time in rows],
        "rhythm": held(np.char.startswith(notes, "("), np.char.lstrip(notes, "(")).tolist(),
        "symbol": held(symbols != RHYTHM, symbols).tolist(),
        "bpm": [f"{rate:.4f}" if LIKELY_BPM[0] <= rate <= LIKELY_BPM[1] else "" for rate in bpm],
    }
