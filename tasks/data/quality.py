"""Which windows of a raw channel cannot be used, and why."""

import numpy as np

from jepaflow.tasks.data.modality import DROP_REASONS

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
