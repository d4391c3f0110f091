"""Recordings: which files hold them, and how they become windows."""

import importlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from jepaflow.configs.data import DataConfig
from jepaflow.configs.support.text import ENCODINGS, listed
from jepaflow.models.channel_groups import ECG_AND_PPG, SEPARATOR, channel_groups, with_channels
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.files.dialect import encoding_of, heading_key
from jepaflow.tasks.data.files.listing import File, suffix_of
from jepaflow.tasks.data.files.parallel import attempt
from jepaflow.tasks.data.modality import MARKED, Block, Layout, Modality, Unusable
from jepaflow.tasks.data.signals.channels import Kind, kind_of, locate, model_channels
from jepaflow.tasks.data.signals.recording import MAX_RATE, Recording, Stream
from jepaflow.tasks.data.signals.wfdb_record import segments
from jepaflow.tasks.data.signals.windows import (
    CLIPPED,
    FLAT,
    GAP,
    LIMITS,
    PASSBAND,
    PULSE_DELAY,
    Cutting,
    Member,
    as_block,
    cut_windows,
    filtered,
)

# An extension, and the module whose `read` (and `parts`, if a record has several files) handles it.
READERS = {
    ".hea": "jepaflow.tasks.data.signals.wfdb_record",
    ".edf": "jepaflow.tasks.data.signals.edf",
    ".bdf": "jepaflow.tasks.data.signals.edf",
    ".csv": "jepaflow.tasks.data.signals.signal_csv",
    ".tsv": "jepaflow.tasks.data.signals.signal_csv",
}
CSV_REVISION = 2  # the first misread some times and columns, so what it cached is decoded again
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

    def reading(self, path: Path) -> list[Any]:
        keys = {"encoding", "time", "time_unit", "csv_rate"}
        guessing = [self.config.model_dump(mode="json", include=keys)] if self.config.channels == "auto" else []
        return [CSV_REVISION] * _is_text(path) + guessing

    def survey(self, path: Path) -> list[Any]:
        """A CSV file's detected encoding, as its place in ENCODINGS; and for a guess, each signal's name and rate."""
        encoding = [ENCODINGS.index(encoding_of(path))] if _is_text(path) else []
        if self.config.channels != "auto":
            return encoding
        try:
            recording = _reader(path).read(path, self.config)
        except Unusable:
            return encoding
        pairs = zip(recording.signals, recording.rates(), strict=True)
        return [*encoding, *([name, rate and round(rate, 1)] for name, rate in pairs if name)]

    def layout(self, surveys: Sequence[list[Any]], spec: InputSpec | None) -> Layout:
        rate, size = self.config.rate, (round(self.config.window * self.config.rate),)
        if spec is None:
            records = [[tuple(entry) for entry in survey if isinstance(entry, list)] for survey in surveys]
            channels = model_channels(self.config, records) or ECG_AND_PPG  # with none, decoding says what files hold
            spec = InputSpec(kind="signal", channels=channels, size=size, mean=(), std=(), rate=rate)
        settings = self.config.model_dump(mode="json", exclude={"rate", "window"}) | {"quality": LIMITS}
        settings["stride"] = self.config.stride or spec.size[0] / (spec.rate or rate)
        return Layout(spec=with_channels(spec, spec.channels), dtype="float16", settings=settings)

    def columns(self, layout: Layout) -> tuple[str, ...]:
        marks = (MARKED,) if _cutting(layout).tolerated else ()
        return (PULSE_DELAY, *marks) if layout.spec.channels == ECG_AND_PPG else marks

    def decode(self, path: Path, layout: Layout) -> Iterator[Block]:
        recording, wanted = _reader(path).read(path, self.config), layout.spec.channels
        places = {slot: place for slot, place in enumerate(locate(wanted, recording, self.config)) if place is not None}
        if not places or (len(places) < len(wanted) and self.config.incomplete == "skip"):
            lacking = [name for slot, name in enumerate(wanted) if slot not in places]
            lacking = lacking if places else list(channel_groups(lacking))
            names = listed(filter(None, recording.channels), 16)
            found = f"its channels are {names}" if recording.channels else "it has no signals"
            raise Unusable(f"no {' or '.join(map(str.upper, lacking[:4]))}: {found}")
        stream = recording.open(list(places.values()))
        rates = dict(zip(places, stream.rates, strict=True))
        unfit = [slot for slot, rate in rates.items() if not _kind(wanted[slot]).min_rate <= rate <= MAX_RATE]
        if unfit and (len(unfit) == len(places) or self.config.incomplete == "skip"):
            name, hint = wanted[unfit[0]], "; if its times have another unit, set data.signals.time_unit"
            raise Unusable(
                f"its {name.upper()} has {rates[unfit[0]]:g} samples a second, "
                f"not {_kind(name).min_rate} to {MAX_RATE:,}{hint * _is_text(path)}"
            )
        if unfit:
            places = {slot: place for slot, place in places.items() if slot not in unfit}
            stream = recording.open(list(places.values()))
        names_of = {slot: recording.channels[place].strip() for slot, place in places.items()}
        members = [Member(slot, name, self._polarity(wanted[slot], name)) for slot, name in names_of.items()]
        remarks = (*_channel_remarks(wanted, names_of), *self._unused(recording, places.values()), *stream.remarks)
        yield from cut_windows(replace(stream, remarks=remarks), _cutting(layout), members)

    def _polarity(self, channel: str, name: str) -> str | None:
        given = {heading_key(key): polarity for key, polarity in self.config.polarity.items()}
        return given.get(heading_key(name)) or given.get(heading_key(channel.partition(SEPARATOR)[0]))

    def _unused(self, recording: Recording, used: Collection[int]) -> list[str]:
        names = [name.strip() for place, name in enumerate(recording.signals) if name and place not in used]
        return [f"Channels not used: {listed(names, 8)}"] if names and self.config.channels == "auto" else []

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

    def describe(self, layout: Layout, surveys: Sequence[list[Any]]) -> str:
        cutting = _cutting(layout)
        bands = [f"{band[0]:g}–{band[1]:g} Hz" if band else "unfiltered" for band in cutting.bands]
        signals = ", ".join(
            f"{group.upper()}{f' ({len(places)} channels)' * (len(places) > 1)} {bands[places[0]]}"
            for group, places in channel_groups(cutting.channels).items()
        )
        guesses = sorted(
            {ENCODINGS[place] for survey in surveys for place in survey if isinstance(place, int)} - {"utf_8"}
        )
        by_name = ". The groups are guessed from the channels' names; to choose, set data.signals.channels"
        guessed = f". CSV files were read as {listed(guesses)}; if that is wrong, set data.signals.encoding"
        return (
            f"Windows: {cutting.length / cutting.rate:g} s at {cutting.rate:g} Hz, one every {cutting.stride:g} s; "
            f"{signals}; each standardised{guessed if guesses and not self.config.encoding else ''}"
            + by_name
            * (self.config.channels == "auto")
        )


def _is_text(path: Path) -> bool:
    return READERS.get(suffix_of(path), READERS[".csv"]) == READERS[".csv"]


def _reader(path: Path) -> ModuleType:
    return importlib.import_module(READERS.get(suffix_of(path), READERS[".csv"]))


def _kind(channel: str) -> Kind:
    return kind_of(channel.partition(SEPARATOR)[0])


def _channel_remarks(wanted: Sequence[str], names: dict[int, str]) -> Iterator[str]:
    for group, slots in channel_groups(wanted).items():
        found = [names[slot] for slot in slots if slot in names]
        yield f"Channels for {group}: {listed(found, 12) or 'none'}"


def _cutting(layout: Layout) -> Cutting:
    spec, settings = layout.spec, layout.settings
    assert spec.rate is not None
    given = {group: settings[f"{group}_band"] for group in ECG_AND_PPG}
    given |= {group.lower(): band for group, band in settings.get("bands", {}).items()}
    bands = [given.get(channel.partition(SEPARATOR)[0], _kind(channel).band) for channel in spec.channels]
    bands = [band if band and band[0] < PASSBAND * spec.rate else None for band in bands]
    tolerated = (GAP,) * ("incomplete" in settings) + (FLAT, CLIPPED) * ("defects" in settings)
    return Cutting(spec.channels, bands, spec.rate, spec.size[0], settings["stride"], tolerated)


def _from_windows(windows: np.ndarray, first: int, cutting: Cutting) -> Block:
    """Every window gives a row, so one with a gap is an error rather than dropped. An absent channel is all NaN."""
    if GAP in cutting.tolerated:
        absent = np.isnan(windows).all(2)
        windows[absent & ~absent.all(1, keepdims=True)] = 0
    broken = np.flatnonzero(~np.isfinite(windows).all((1, 2)))
    if len(broken):
        raise ValueError(f"window {first + broken[0]} holds NaN or infinite values")
    flat = np.ptp(windows, axis=2) == 0
    centred = np.where(flat[..., None], 0, windows - windows.mean(2, keepdims=True))
    channels = [filtered(centred[:, at], cutting.rate, band, cutting.rate) for at, band in enumerate(cutting.bands)]
    dead = flat & windows.any(2) if FLAT in cutting.tolerated else None
    return as_block(np.stack(channels, 1), cutting, np.zeros(len(windows)), np.zeros(len(windows), np.uint8), 0, dead)
