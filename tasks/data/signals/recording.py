"""What a reader of recordings returns."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from jepaflow.configs.support.errors import InputError

PIECE_SECONDS = 600
MAX_RECORD_SAMPLES = 5_000_000_000  # a channel: 115 days at 500 Hz
MAX_RATE = 50_000


@dataclass(frozen=True)
class Stream:
    """Some channels of a recording from `start_seconds` on: each piece has an array a channel, NaN in gaps."""

    rates: Sequence[float]
    pieces: Iterator[list[np.ndarray]]
    start_seconds: float = 0.0
    remarks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Recording:
    """`open` takes places in `channels`. `rates` may be estimates, and None where nothing tells.

    The channels at `others` are times, counters or codes, which only a name in the config makes a signal.
    """

    channels: Sequence[str]
    open: Callable[[list[int]], Stream]
    rates: Callable[[], Sequence[float | None]]
    others: frozenset[int] = frozenset()

    @property
    def signals(self) -> list[str]:
        """`channels`, with no name for the others."""
        return ["" if place in self.others else name for place, name in enumerate(self.channels)]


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
