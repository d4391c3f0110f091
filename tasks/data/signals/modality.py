"""Recordings of ECG and PPG: which files hold them, and how they become windows."""

import importlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np

from jepaflow.configs.data import DataConfig
from jepaflow.configs.support.text import ENCODINGS, listed
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.files.dialect import encoding_of
from jepaflow.tasks.data.files.listing import File, suffix_of
from jepaflow.tasks.data.files.parallel import attempt
from jepaflow.tasks.data.modality import Block, Layout, Modality, Unusable
from jepaflow.tasks.data.signals.recording import MAX_RATE, Stream, find_channel
from jepaflow.tasks.data.signals.wfdb_record import segments
from jepaflow.tasks.data.signals.windows import LIMITS, Cutting, as_block, cut_windows, filtered

# An extension, and the module whose `read` (and `parts`, if a record has several files) handles it.
READERS = {
    ".hea": "jepaflow.tasks.data.signals.wfdb_record",
    ".edf": "jepaflow.tasks.data.signals.edf",
    ".bdf": "jepaflow.tasks.data.signals.edf",
    ".csv": "jepaflow.tasks.data.signals.signal_csv",
    ".tsv": "jepaflow.tasks.data.signals.signal_csv",
}
SIGNALS = ("ecg", "ppg")
MIN_RATE = 20  # slower channels are a monitor's numerics, not waveforms
WINDOWS_PER_BLOCK = 256


class Recordings(Modality):
    sample = "window"
    file = "recording"
    origin = "record"
    folders_are_classes = False  # they are usually patients

    def __init__(self, config: DataConfig) -> None:
        self.config = config.signals

    def select(self, files: list[File]) -> list[File]:
        """A record is named without its extension, unless two would then be alike."""
        records = [file for file in files if suffix_of(file.path) in READERS]
        listings = (attempt(partial(segments, file.path)) for file in records if suffix_of(file.path) == ".hea")
        parts = {segment for listing in listings if isinstance(listing, list) for segment in listing}
        records = [file for file in records if file.path not in parts]
        stems = [file.name[: file.name.lower().rindex(suffix_of(file.path))] for file in records]
        counts = Counter(stems)
        return [
            replace(file, name=stem) if counts[stem] == 1 else file for file, stem in zip(records, stems, strict=True)
        ]

    def parts(self, path: Path) -> list[Path]:
        reader = _reader(path)
        return reader.parts(path) if hasattr(reader, "parts") else [path]

    def survey(self, path: Path) -> list[int]:
        """A CSV file's detected encoding, as its place in ENCODINGS."""
        return [ENCODINGS.index(encoding_of(path))] if _is_text(path) else []

    def layout(self, surveys: Sequence[list[int]], spec: InputSpec | None) -> Layout:
        rate, size = self.config.rate, (round(self.config.window * self.config.rate),)
        spec = spec or InputSpec(kind="signal", channels=SIGNALS, size=size, mean=(), std=(), rate=rate)
        count = len(spec.channels)
        settings = self.config.model_dump(mode="json", exclude={"rate", "window"}) | {"quality": LIMITS}
        settings["stride"] = self.config.stride or spec.size[0] / (spec.rate or rate)
        standardised = spec.model_copy(update={"mean": (0.0,) * count, "std": (1.0,) * count})
        return Layout(spec=standardised, dtype="float16", settings=settings)

    def columns(self, layout: Layout) -> tuple[str, ...]:
        return ("ptt_ms",)

    def decode(self, path: Path, layout: Layout) -> Iterator[Block]:
        recording = _reader(path).read(path, self.config)
        signals = layout.spec.channels
        places = [find_channel(signal, recording.channels, getattr(self.config, signal)) for signal in signals]
        if lacking := [signal.upper() for signal, place in zip(signals, places, strict=True) if place is None]:
            names = listed(filter(None, recording.channels), 16)
            found = f"its channels are {names}" if recording.channels else "it has no signals"
            raise Unusable(f"no {' or '.join(lacking)}: {found}")
        stream = recording.open(places)
        for signal, rate in zip(signals, stream.rates, strict=True):
            if not MIN_RATE <= rate <= MAX_RATE:
                hint = "; if its times are not seconds, set data.signals.csv_rate" * _is_text(path)
                raise Unusable(
                    f"its {signal.upper()} has {rate:g} samples a second, not {MIN_RATE} to {MAX_RATE:,}{hint}"
                )
        yield from cut_windows(stream, _cutting(layout))

    def from_array(self, array: np.ndarray, layout: Layout) -> Iterator[Block]:
        """Raw values at the model's rate: windows [n, channels, length], or one recording [channels, T]."""
        cutting, (count, length) = _cutting(layout), layout.spec.shape
        if count == 1 and array.ndim == 2 and array.shape[1] == length:
            array = array[:, None]
        if array.shape[1:] == (count, length):
            for start in range(0, len(array), WINDOWS_PER_BLOCK):
                yield _from_windows(array[start : start + WINDOWS_PER_BLOCK].astype(np.float64), start, cutting)
            return
        channels = np.atleast_2d(array)
        channels = channels if len(channels) == count else channels.T
        if channels.ndim != 2 or len(channels) != count:
            raise ValueError(
                f"its shape is {list(array.shape)}, where [n, {count}, {length}] or [{count}, samples] is needed, "
                f"at {cutting.rate:g} Hz"
            )
        step = WINDOWS_PER_BLOCK * length
        pieces = (list(channels[:, at : at + step].astype(np.float64)) for at in range(0, channels.shape[1], step))
        yield from cut_windows(Stream([cutting.rate] * count, pieces), cutting)

    def sample_names(self, file: File, rows: range, *, alone: bool) -> list[str]:
        return [file.name] * len(rows)

    def own_labels(self, path: Path) -> dict[str, np.ndarray]:
        return {}

    def describe(self, layout: Layout, surveys: Sequence[list[int]]) -> str:
        cutting = _cutting(layout)
        bands = [f"{band[0]:g}–{band[1]:g} Hz" if band else "unfiltered" for band in cutting.bands]
        signals = ", ".join(f"{signal.upper()} {band}" for signal, band in zip(cutting.channels, bands, strict=True))
        guesses = sorted({ENCODINGS[place] for survey in surveys for place in survey} - {"utf_8"})
        guessed = f". CSV files were read as {listed(guesses)}; if that is wrong, set data.signals.encoding"
        return (
            f"Windows: {cutting.length / cutting.rate:g} s at {cutting.rate:g} Hz, one every {cutting.stride:g} s; "
            f"{signals}; each standardised{guessed if guesses and not self.config.encoding else ''}"
        )


def _is_text(path: Path) -> bool:
    return READERS.get(suffix_of(path), READERS[".csv"]) == READERS[".csv"]


def _reader(path: Path) -> ModuleType:
    return importlib.import_module(READERS.get(suffix_of(path), READERS[".csv"]))


def _cutting(layout: Layout) -> Cutting:
    spec = layout.spec
    assert spec.rate is not None
    bands = [layout.settings[f"{signal}_band"] for signal in spec.channels]
    return Cutting(spec.channels, bands, spec.rate, spec.size[0], layout.settings["stride"])


def _from_windows(windows: np.ndarray, first: int, cutting: Cutting) -> Block:
    """Every window gives a row, so one with a gap is an error rather than dropped."""
    broken = np.flatnonzero(~np.isfinite(windows).all((1, 2)))
    if len(broken):
        raise ValueError(f"window {first + broken[0]} holds NaN or infinite values")
    centred = windows - windows.mean(2, keepdims=True)
    channels = [filtered(centred[:, at], cutting.rate, band, cutting.rate) for at, band in enumerate(cutting.bands)]
    return as_block(np.stack(channels, 1), cutting, np.zeros(len(windows)), np.zeros(len(windows), np.uint8), 0)
