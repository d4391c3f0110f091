"""What the shape of heartbeats tells: the delay from ECG to pulse, and which way up a channel was recorded."""

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.signal import find_peaks

PULSES = ("ppg", "abp")
UPSIDE_DOWN = -0.3  # an `uprightness` under this is worth a note


def uprightness(windows: np.ndarray, group: str) -> float:
    """The median skewness of [n, length]. A pulse rises faster than it falls; other signals have their peaks on top."""
    values = np.diff(windows) if group in PULSES else windows
    values = values - values.mean(1, keepdims=True)
    spread = values.std(1)
    return float(np.median((values**3).mean(1) / np.where(spread > 0, spread, 1) ** 3))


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
