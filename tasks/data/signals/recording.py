"""What a reader of recordings returns, and how its channels are found by name."""

import importlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.files.dialect import heading_key

PIECE_SECONDS = 600
MAX_RECORD_SAMPLES = 5_000_000_000  # a channel: 115 days at 500 Hz
MAX_RATE = 50_000
# By preference. Lead II comes first: monitors show it, and its R peaks are the tallest.
USUAL_NAMES = {
    "ecg": (
        r"((ecg|ekg) ?)?(lead ?|ml ?|d ?)?ii",
        r"ecg|ekg",
        r"((ecg|ekg) ?)?(lead ?|ml ?)?(i|iii)",
        r"((ecg|ekg) ?)?(lead ?)?(v[1-6]?|av[flr]|mcl ?\d?)",
        r"(.* )?(ecg|ekg)(?!.*\b(hr|rate|quality|sqi)\b).*",
    ),
    "ppg": (r"pleth|ppg", r"(.* )?(pleth|ppg|bvp|photopleth)(?!.*\b(hr|rate|quality|sqi)\b).*"),
}


@dataclass(frozen=True)
class Stream:
    """Some channels of a recording from `start_seconds` on: each piece has an array a channel, NaN in gaps."""

    rates: Sequence[float]
    pieces: Iterator[list[np.ndarray]]
    start_seconds: float = 0.0


@dataclass(frozen=True)
class Recording:
    """`open` takes places in `channels`."""

    channels: Sequence[str]
    open: Callable[[list[int]], Stream]


def find_channel(signal: str, channels: Sequence[str], configured: str | Sequence[str] | None) -> int | None:
    """Case, punctuation and a unit in brackets do not matter."""
    whole = [heading_key(name) for name in channels]
    bare = [heading_key(re.sub(r"[\[(].*[\])]", "", name)) for name in channels]
    wanted = [configured] if isinstance(configured, str) else configured
    patterns = [re.escape(heading_key(name)) for name in wanted] if wanted else USUAL_NAMES[signal]
    for pattern in patterns:
        for keys in (whole, bare):
            if places := [place for place, key in enumerate(keys) if re.fullmatch(pattern, key)]:
                return places[0]
    return None


def check_length(samples: float) -> None:
    if samples > MAX_RECORD_SAMPLES:
        raise ValueError(f"it spans {samples:,.0f} samples a channel, past the limit of {MAX_RECORD_SAMPLES:,}")


def missing(counts: Sequence[int]) -> Iterator[list[np.ndarray]]:
    """A gap of so many samples in each channel, in pieces."""
    parts = 1 + max(counts) // 1_000_000
    for part in range(parts):
        yield [np.full(count * (part + 1) // parts - count * part // parts, np.nan) for count in counts]


def physio_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"Reading these recordings needs {name}, from jepaflow[physio]. In the clone: pip install '.[physio]'"
        ) from error
