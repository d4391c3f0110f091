"""From channels at their own rates to aligned, filtered windows, each checked for quality, a few minutes at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count

import numpy as np
from scipy.ndimage import map_coordinates
from scipy.signal import butter, sosfiltfilt

from jepaflow.models.channel_groups import ECG_AND_PPG, SEPARATOR, channel_groups
from jepaflow.tasks.data.cache.hashing import key_of
from jepaflow.tasks.data.modality import DROP_REASONS, MARKED, Block, Unusable
from jepaflow.tasks.data.signals.pulse import UPSIDE_DOWN, pulse_delay_ms, uprightness
from jepaflow.tasks.data.signals.recording import PIECE_SECONDS, Stream

Band = Sequence[float] | None
FILTER_ORDER = 4
PASSBAND = 0.45  # of a rate: the highest frequency kept, short of aliasing
SETTLING_PERIODS = 10  # of the band's low edge: the signal either side of a piece that its filter needs
MAX_BLOCK_VALUES = 1 << 21
ORIGIN_VALUES = 4096
SLACK = 1e-6  # of a sample, for times that are whole in decimal and not in binary
PULSE_DELAY = "ptt_ms"
SIGNS = {"upright": 1, "inverted": -1}
DEAD_LEVEL = 1.0  # a live channel has mean 0, so a model can tell one that is flat throughout from one that is absent


@dataclass(frozen=True)
class Cutting:
    """`length` is a window's samples at `rate`, and `stride` is in seconds.

    A window is kept, and marked, in spite of the `tolerated` DROP_REASONS. A channel with a gap is then left out of it.
    """

    channels: tuple[str, ...]
    bands: Sequence[Band]
    rate: float
    length: int
    stride: float
    tolerated: tuple[int, ...] = ()


@dataclass
class Member:
    """A stream's channel: its `place` in a window, and its name in the file. `sign` is settled by its first windows."""

    place: int
    name: str = ""
    polarity: str | None = None
    sign: int = 0


def cut_windows(stream: Stream, cutting: Cutting, members: Sequence[Member] = ()) -> Iterator[Block]:
    """Windows start at whole strides, and every channel is sampled at the same instants, so none is shifted."""
    members = members or [Member(place) for place in range(len(cutting.channels))]
    seconds, width = cutting.length / cutting.rate, len(cutting.channels)
    margin = max([2 * FLAT_SECONDS, *(SETTLING_PERIODS / band[0] for band in cutting.bands if band)])
    most = max(1, min(int(PIECE_SECONDS / cutting.stride), 2 * MAX_BLOCK_VALUES // (cutting.length * max(2, width))))
    held, origin = _Held(stream), 0
    for first in count(0, most):
        starts = (first + np.arange(most)) * cutting.stride
        raw = held.between(starts[0] - margin, starts[-1] + seconds + margin)
        starts = starts[starts + seconds <= held.seconds + SLACK]
        if len(starts) == 0 and first == 0:
            raise Unusable(f"its {held.seconds:.3g} s are shorter than one window of {seconds:g} s")
        if len(starts) == 0:
            return
        origin = origin or _opening_key([values for values, _ in raw], any if cutting.tolerated else all)
        channels = [_Channel(*part, rate) for part, rate in zip(raw, stream.rates, strict=True)]
        reasons = np.array([channel.drop_reasons(starts, seconds) for channel in channels])
        dropped = _first(np.where(np.isin(reasons, cutting.tolerated), 0, reasons))
        dropped[(reasons == GAP).all(0)] = GAP
        times = starts[:, None] + np.arange(cutting.length) / cutting.rate
        x, remarks = np.zeros((len(starts), width, cutting.length)), list(stream.remarks)
        dead = np.zeros((len(starts), width), bool)
        for member, channel, own in zip(members, channels, reasons, strict=True):
            place, used = member.place, (dropped == 0) & (own != GAP)
            x[dropped > 0, place] = channel.unfiltered(times[dropped > 0])
            if used.any():
                x[used, place] = channel.resampled(times[used], cutting.bands[place], cutting.rate, own[used] == FLAT)
                remarks += _settle_sign(member, x[used & (own == 0), place], cutting)
                x[used, place] *= member.sign or 1
                dead[:, place] = used & ~x[:, place].any(1)
        block = as_block(x, cutting, stream.start_seconds + starts, dropped, origin, dead)
        marks = np.where(dropped == 0, _first(reasons), 0)
        remarks += [f"Kept and marked: {MARK_WORDS[mark]}" for mark in np.unique(marks[marks > 0])]
        extras = {**block.extras, MARKED: marks} if cutting.tolerated else block.extras
        yield replace(block, extras=extras, remarks=tuple(remarks))


def _first(reasons: np.ndarray) -> np.ndarray:
    """Of [channels, windows], each window's first that is not 0."""
    return reasons[(reasons > 0).argmax(0), np.arange(reasons.shape[1])]


def _settle_sign(member: Member, windows: np.ndarray, cutting: Cutting) -> list[str]:
    if member.polarity in SIGNS:
        member.sign = SIGNS[member.polarity]
    if member.sign or not len(windows):
        return []
    group = cutting.channels[member.place].partition(SEPARATOR)[0]
    upright = uprightness(windows, group)
    member.sign = -1 if member.polarity == "auto" and upright < 0 else 1
    if member.sign < 0:
        return [f"Polarity: {member.name} is taken to be upside down, and is inverted"]
    if group == "ppg" and upright < UPSIDE_DOWN:
        fix = "set data.signals.polarity.ppg to inverted, or to auto to decide for each record"
        return [f"Polarity: a PPG looks upside down, as raw light does; if so, {fix}"]
    return []


def as_block(
    x: np.ndarray,
    cutting: Cutting,
    starts: np.ndarray,
    dropped: np.ndarray,
    origin: int,
    dead: np.ndarray | None = None,
) -> Block:
    """Each channel of each window gets mean 0, and each group spread 1, so its channels keep their proportions.

    An absent channel is all 0, and a `dead` one all DEAD_LEVEL. A dropped window keeps its gaps, to be shown.
    """
    known = np.isfinite(x)
    counts = np.maximum(known.sum(2, keepdims=True), 1)
    x = np.where(known, x, 0)
    x = np.where(known, x - x.sum(2, keepdims=True) / counts, 0)
    power = np.square(x).sum(2, keepdims=True) / counts
    for places in channel_groups(cutting.channels).values():
        power[:, places] = power[:, places].sum(1, keepdims=True) / (power[:, places] > 0).sum(1, keepdims=True).clip(1)
    x = np.where(known, x / np.sqrt(np.where(power > 0, power, 1)), np.nan)
    extras = {}
    if cutting.channels == ECG_AND_PPG:
        delays = extras[PULSE_DELAY] = np.full(len(x), np.nan)
        delays[dropped == 0] = [pulse_delay_ms(ecg, ppg, cutting.rate) for ecg, ppg in x[dropped == 0]]
    if dead is not None:
        x[dead] = DEAD_LEVEL
    stored = x.astype(np.float16)
    return Block(stored, np.array([key_of(window.tobytes()) for window in stored]), origin, starts, dropped, extras)


def filtered(values: np.ndarray, rate: float, band: Band, new_rate: float) -> np.ndarray:
    """Forwards and backwards along the last axis, so without delay. It also keeps resampling from aliasing."""
    high = min(band[1] if band else math.inf, PASSBAND * new_rate)
    if not band and rate <= new_rate:
        return values
    sections = _sections(band[0] if band else None, high if high < PASSBAND * rate else None, rate)
    padding = min(values.shape[-1] - 1, round(rate / band[0]) if band else 100)
    return sosfiltfilt(sections.copy(), values, padtype="even", padlen=padding)


@cache
def _sections(low: float | None, high: float | None, rate: float) -> np.ndarray:
    edges, kind = ((low, high), "bandpass") if low and high else (low, "highpass") if low else (high, "lowpass")
    return butter(FILTER_ORDER, edges, kind, fs=rate, output="sos")


def _opening_key(channels: list[np.ndarray], enough: Callable[[Iterable[int]], bool]) -> int:
    """A record's identity: its first changing values, which stay as it is renamed, copied or grows. 0 if none yet."""
    known = [values[np.isfinite(values)].astype(np.float32) for values in channels]
    changing = [values[1:][np.diff(values) != 0][:ORIGIN_VALUES] for values in known]
    return key_of(*(values.tobytes() for values in changing)) if enough(map(len, changing)) else 0


class _Channel:
    """Part of a channel at its own rate. `offset` is the number of its first sample."""

    def __init__(self, values: np.ndarray, offset: int, rate: float) -> None:
        self.values, self.offset, self.rate = values, offset, rate
        self.runs = run_lengths(values)

    def drop_reasons(self, starts: np.ndarray, seconds: float) -> list[int]:
        begins, ends = np.ceil(np.array([starts, starts + seconds]) * self.rate - SLACK).astype(np.int64) - self.offset
        parts = map(slice, np.minimum(begins, ends - 1), ends)
        return [drop_reason(self.values[part], self.runs[part], self.rate) for part in parts]

    def unfiltered(self, times: np.ndarray) -> np.ndarray:
        return self.values.take(np.rint(times * self.rate).astype(np.int64) - self.offset, mode="clip")

    def resampled(self, times: np.ndarray, band: Band, new_rate: float, marked: np.ndarray) -> np.ndarray:
        """Gaps and flat lines are bridged first, so that their edges do not ring into the windows beside them.

        In the windows that are `marked` for it, a flat line is put back.
        """
        good = np.flatnonzero(np.isfinite(self.values) & (self.runs < FLAT_SECONDS * self.rate))
        if not len(good):
            return np.zeros(times.shape)
        bridged = np.interp(np.arange(len(self.values)), good, self.values[good])
        smooth = filtered(bridged, self.rate, band, new_rate)
        places = times * self.rate - self.offset
        windows = map_coordinates(smooth, [places], order=3, mode="nearest")
        flat = self.runs.take(np.floor(places + SLACK).astype(np.int64), mode="clip") >= FLAT_SECONDS * self.rate
        flat &= marked[:, None]
        level = np.where(flat, 0, windows).sum(1, keepdims=True) / (~flat).sum(1, keepdims=True).clip(1)
        return np.where(flat, level, windows)


class _Held:
    """The part of a stream that is in memory. It only moves forward."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.values = [np.empty(0) for _ in stream.rates]
        self.offsets = [0 for _ in stream.rates]

    @property
    def seconds(self) -> float:
        """How far all channels have been read."""
        ends = zip(self.offsets, self.values, self.stream.rates, strict=True)
        return min((offset + len(values)) / rate for offset, values, rate in ends)

    def between(self, start: float, stop: float) -> list[tuple[np.ndarray, int]]:
        """Each channel's samples, and the number of the first."""
        self._forget(start)
        while self.seconds < stop and (piece := next(self.stream.pieces, None)) is not None:
            self.values = [np.concatenate(pair) for pair in zip(self.values, piece, strict=True)]
            self._forget(start)
        ends = zip(self.offsets, self.values, self.stream.rates, strict=True)
        return [(values[: int(stop * rate) - offset], offset) for offset, values, rate in ends]

    def _forget(self, before: float) -> None:
        for place, rate in enumerate(self.stream.rates):
            past = min(max(0, int(before * rate) - self.offsets[place]), len(self.values[place]))
            self.values[place] = self.values[place][past:]
            self.offsets[place] += past


GAP, FLAT, CLIPPED = (DROP_REASONS.index(reason) for reason in ("gap", "flat", "clipped"))
MARK_WORDS = {GAP: "a gap in some of the channels", FLAT: "a flat stretch", CLIPPED: "clipping"}
FLAT_SECONDS = 1.0  # a live sensor's noise moves its last bit well within this
CLIPPED_SECONDS = 0.2  # longer than the crest of a coarsely quantised pulse
CLIPPED_SHARE = 0.25  # of a window, in shorter stretches; monitors often trim less than this from every beat
BASELINE_BAND = 0.25  # an extreme this near the median, as a share of the range, is a quiet baseline and no rail
LIMITS = [FLAT_SECONDS, CLIPPED_SECONDS, CLIPPED_SHARE, BASELINE_BAND]  # part of the cache's key


def run_lengths(values: np.ndarray) -> np.ndarray:
    """For each sample, how many equal ones stand in a row with it."""
    lengths = np.diff(np.flatnonzero(np.r_[True, values[1:] != values[:-1], True]))
    return lengths.repeat(lengths)


def drop_reason(window: np.ndarray, runs: np.ndarray, rate: float) -> int:
    """An index into DROP_REASONS. `runs` reach past the window, so a flat line counts wherever it touches."""
    if not np.isfinite(window).all():
        return GAP
    low, high, longest = window.min(), window.max(), runs.max()
    if low == high or longest >= FLAT_SECONDS * rate:
        return FLAT
    if longest < 3:
        return 0
    for rail in (low, high):
        held = runs[(window == rail) & (runs >= 3)]
        stuck = held.max(initial=0) >= CLIPPED_SECONDS * rate or len(held) >= CLIPPED_SHARE * len(window)
        if stuck and abs(rail - np.median(window)) > BASELINE_BAND * (high - low):
            return CLIPPED
    return 0
