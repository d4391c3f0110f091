"""WFDB records, through wfdb: one segment or many, each channel at its own rate."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jepaflow.configs.signals import SignalsConfig
from jepaflow.tasks.data.signals.recording import PIECE_SECONDS, Recording, Stream, check_length, missing, physio_module

NOTHING = "~"  # in place of a file or a segment
MAX_HEADER_BYTES = 16 << 20


def segments(path: Path) -> list[Path]:
    """The headers of a multi-segment record's segments, which are not records of their own."""
    record, *rest = _first_words(path)
    return [path.with_name(f"{name}.hea") for name in dict.fromkeys(rest) if name != NOTHING] if "/" in record else []


def parts(path: Path) -> list[Path]:
    headers = segments(path) or [path]
    files = (path.with_name(name) for header in headers for name in _first_words(header)[1:] if name != NOTHING)
    return list(dict.fromkeys([path, *headers, *files]))


def read(path: Path, config: SignalsConfig) -> Recording:
    wfdb = physio_module("wfdb")
    if not path.with_suffix(".hea").exists():
        raise ValueError("a WFDB header's name must end in .hea, in lower case")
    record = str(path.absolute().with_suffix(""))
    header = layout = wfdb.rdheader(record)
    stretches: list[tuple[Any, int | None]] = [(record, header.sig_len)]
    if isinstance(header, wfdb.MultiRecord):
        names = [None if name == NOTHING else str(path.absolute().with_name(name)) for name in header.seg_name]
        stretches = list(zip(names, header.seg_len, strict=True))
        layout = wfdb.rdheader(next(name for name in names if name))
    channels = [name or f"signal {place}" for place, name in enumerate(layout.sig_name or ())]

    def pieces(places: list[int], per_frame: list[int]) -> Iterator[list[np.ndarray]]:
        for name, frames in stretches:
            held = (wfdb.rdheader(name).sig_name or []) if name and frames != 0 else []
            own = [layout.sig_name[place] for place in places]
            here = places if held == layout.sig_name else [held.index(one) if one in held else None for one in own]
            present = [at for at, place in enumerate(here) if place is not None]
            if not present or (None in here and config.incomplete == "skip"):
                yield from missing([int(frames or 0) * count for count in per_frame])
                continue
            step = max(1, int(PIECE_SECONDS * header.fs))
            for piece in _read_segment(wfdb, name, frames, [here[at] for at in present], step):
                read, length = dict(zip(present, piece, strict=True)), len(piece[0]) // per_frame[present[0]]
                yield [read[at] if at in read else np.full(length * n, np.nan) for at, n in enumerate(per_frame)]

    def opened(places: list[int]) -> Stream:
        per_frame = [layout.samps_per_frame[place] or 1 for place in places]
        check_length(sum(frames or 0 for _, frames in stretches) * max(per_frame))
        return Stream([header.fs * count for count in per_frame], pieces(places, per_frame))

    return Recording(channels, opened, lambda: [header.fs * (count or 1) for count in layout.samps_per_frame or ()])


def _read_segment(wfdb: Any, name: str, frames: int | None, places: list[Any], step: int) -> Iterator[list[np.ndarray]]:
    """wfdb reads a record whose header gives no length only whole."""
    spans = [(0, None)] if frames is None else ((at, min(at + step, frames)) for at in range(0, frames, step))
    for start, stop in spans:
        yield wfdb.rdrecord(name, sampfrom=start, sampto=stop, channels=places, smooth_frames=False).e_p_signal


def _first_words(path: Path) -> list[str]:
    if path.stat().st_size > MAX_HEADER_BYTES:
        raise ValueError(f"{path.name} is past the limit of {MAX_HEADER_BYTES >> 20} MiB for a header")
    lines = map(str.split, path.read_text(errors="replace").splitlines())
    words = [line[0] for line in lines if line and not line[0].startswith("#")]
    if not words:
        raise ValueError(f"{path.name} is empty")
    return words
