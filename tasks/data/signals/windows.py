"""From channels at their own rates to aligned, filtered windows, each checked for quality, a few minutes at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count

import numpy as np
from scipy.ndimage import map_coordinates, uniform_filter1d
from scipy.signal import butter, find_peaks, sosfiltfilt

from jepaflow.tasks.data.cache.hashing import key_of
from jepaflow.tasks.data.modality import DROP_REASONS, Block, Unusable
from jepaflow.tasks.data.signals.recording import PIECE_SECONDS, Stream

Band = Sequence[float] | None
FILTER_ORDER = 4
PASSBAND = 0.45  # of a rate: the highest frequency kept, short of aliasing
SETTLING_PERIODS = 10  # of the band's low edge: the signal either side of a piece that its filter needs
MAX_BLOCK_VALUES = 1 << 21
ORIGIN_VALUES = 4096
SLACK = 1e-6  # of a sample, for times that are whole in decimal and not in binary


@dataclass(frozen=True)
class Cutting:
    """`length` is a window's samples at `rate`, and `stride` is in seconds."""

    channels: tuple[str, ...]
    bands: Sequence[Band]
    rate: float
    length: int
    stride: float


def cut_windows(stream: Stream, cutting: Cutting) -> Iterator[Block]:
    """Windows start at whole strides, and every channel is sampled at the same instants, so none is shifted."""
    seconds = cutting.length / cutting.rate
    margin = max([2 * FLAT_SECONDS, *(SETTLING_PERIODS / band[0] for band in cutting.bands if band)])
    most = max(1, min(int(PIECE_SECONDS / cutting.stride), MAX_BLOCK_VALUES // cutting.length))
    held, origin = _Held(stream), 0
    for first in count(0, most):
        starts = (first + np.arange(most)) * cutting.stride
        raw = held.between(starts[0] - margin, starts[-1] + seconds + margin)
        starts = starts[starts + seconds <= held.seconds + SLACK]
        if len(starts) == 0 and first == 0:
            raise Unusable(f"its {held.seconds:.3g} s are shorter than one window of {seconds:g} s")
        if len(starts) == 0:
            return
        origin = origin or _opening_key([values for values, _ in raw])
        channels = [_Channel(*part, rate) for part, rate in zip(raw, stream.rates, strict=True)]
        reasons = np.array([channel.drop_reasons(starts, seconds) for channel in channels])
        dropped = reasons[(reasons > 0).argmax(0), np.arange(len(starts))]
        times = starts[:, None] + np.arange(cutting.length) / cutting.rate
        x = np.empty((len(starts), len(channels), cutting.length))
        for place, (channel, band) in enumerate(zip(channels, cutting.bands, strict=True)):
            x[dropped > 0, place] = channel.unfiltered(times[dropped > 0])
            if not dropped.all():
                x[dropped == 0, place] = channel.resampled(times[dropped == 0], band, cutting.rate)
        yield as_block(x, cutting, stream.start_seconds + starts, dropped, origin)


def as_block(x: np.ndarray, cutting: Cutting, starts: np.ndarray, dropped: np.ndarray, origin: int) -> Block:
    """Each channel of each window gets mean 0 and spread 1. A dropped window keeps its gaps, to be shown."""
    known = np.isfinite(x)
    counts = np.maximum(known.sum(2, keepdims=True), 1)
    x = np.where(known, x, 0)
    x = np.where(known, x - x.sum(2, keepdims=True) / counts, 0)
    spread = np.sqrt(np.square(x).sum(2, keepdims=True) / counts)
    x = np.where(known, x / np.where(spread > 0, spread, 1), np.nan)
    delays = np.full(len(x), np.nan)
    if cutting.channels == ("ecg", "ppg"):
        delays[dropped == 0] = [pulse_delay_ms(ecg, ppg, cutting.rate) for ecg, ppg in x[dropped == 0]]
    stored = x.astype(np.float16)
    ids = np.array([key_of(window.tobytes()) for window in stored])
    return Block(stored, ids, origin, starts, dropped, {"ptt_ms": delays})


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


def _opening_key(channels: list[np.ndarray]) -> int:
    """A record's identity: its first changing values, which stay as it is renamed, copied or grows. 0 if none yet."""
    known = [values[np.isfinite(values)].astype(np.float32) for values in channels]
    changing = [values[1:][np.diff(values) != 0][:ORIGIN_VALUES] for values in known]
    return key_of(*(values.tobytes() for values in changing)) if all(map(len, changing)) else 0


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

    def resampled(self, times: np.ndarray, band: Band, new_rate: float) -> np.ndarray:
        """Gaps and flat lines are bridged first, so that their edges do not ring into the windows beside them."""
        good = np.flatnonzero(np.isfinite(self.values) & (self.runs < FLAT_SECONDS * self.rate))
        bridged = np.interp(np.arange(len(self.values)), good, self.values[good])
        smooth = filtered(bridged, self.rate, band, new_rate)
        return map_coordinates(smooth, [times * self.rate - self.offset], order=3, mode="nearest")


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
    median = np.median(window)
    for rail in (low, high):
        held = runs[(window == rail) & (runs >= 3)]
        stuck = held.max(initial=0) >= CLIPPED_SECONDS * rate or len(held) >= CLIPPED_SHARE * len(window)
        if stuck and abs(rail - median) > BASELINE_BAND * (high - low):
            return CLIPPED
    return 0


QRS_SECONDS = 0.1
MIN_BEAT_SECONDS = 0.28  # 214 a minute
EARLIEST_SECONDS = 0.05  # a rise sooner than this after an R peak belongs to the beat before
LATEST_SECONDS = 1.0
MIN_BEATS = 3
MAX_SCATTER_SECONDS = 0.03  # beats that agree less than this were not paired with their own pulses


def pulse_delay_ms(ecg: np.ndarray, ppg: np.ndarray, rate: float) -> float:
    """The median over the window's beats; NaN if there are too few, or they disagree."""
    half = max(1, round(QRS_SECONDS * rate / 2))
    near = _peaks(uniform_filter1d(np.gradient(ecg) ** 2, 2 * half + 1), rate, 0.3)
    around = np.clip(near[:, None] + np.arange(-half, half + 1), 0, len(ecg) - 1)
    beats = around[np.arange(len(near)), np.abs(ecg[around]).argmax(1)]
    rises = _peaks(np.gradient(ppg), rate, 0.5)
    following = np.searchsorted(rises, beats + EARLIEST_SECONDS * rate)
    paired = following < len(rises)
    delays = (rises[following[paired]] - beats[paired]) / rate
    if len(delays) < MIN_BEATS:
        return np.nan
    delay = np.median(delays)
    steady = np.median(np.abs(delays - delay)) <= MAX_SCATTER_SECONDS
    return float(1000 * delay) if steady and delay <= LATEST_SECONDS else np.nan


def _peaks(values: np.ndarray, rate: float, share: float) -> np.ndarray:
    """The peaks that reach this share of the tallest values."""
    return find_peaks(values, share * np.quantile(values, 0.98), distance=max(1, MIN_BEAT_SECONDS * rate))[0]
