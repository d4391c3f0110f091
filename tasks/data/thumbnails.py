"""Thumbnails of samples, for the report and the labelling page."""

import io

import numpy as np
from PIL import Image, ImageDraw

from jepaflow.models.channel_groups import channel_groups
from jepaflow.models.inputs import InputSpec

THUMBNAIL_SIDE = 64
TRACE_ASPECT = 3
OVERSAMPLING = 3  # Pillow draws lines without smoothing them
COLOURS = ("#b03a2e", "#1f618d", "#1e8449", "#7d3c98")
MAX_TRACES = 6


def sample_pictures(x: np.ndarray, spec: InputSpec, side: int = THUMBNAIL_SIDE) -> list[bytes]:
    """One small PNG for each of the samples [n, *spec.shape], at most `side` pixels high."""
    pictures = []
    for sample in np.nan_to_num(x):
        content = io.BytesIO()
        (_thumbnail(sample, side) if len(spec.size) == 2 else _trace(sample[shown_channels(spec)], side)).save(
            content, "PNG"
        )
        pictures.append(content.getvalue())
    return pictures


def shown_channels(spec: InputSpec) -> list[int]:
    """The channels that are drawn: the first of each group before any second one."""
    ranked = sorted(
        (rank, place) for places in channel_groups(spec.channels).values() for rank, place in enumerate(places)
    )
    return sorted(place for _, place in ranked[:MAX_TRACES])


def _thumbnail(sample: np.ndarray, side: int) -> Image.Image:
    planes = sample[:3] if len(sample) >= 3 else sample[:1]
    if 0 < planes.max() < 1 / 8:  # 12-bit values in a 16-bit file would look black
        planes = planes / planes.max()
    pixels = np.rint(np.clip(planes, 0, 1) * 255).astype(np.uint8)
    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    image.thumbnail((side, side))
    return image


def _trace(sample: np.ndarray, side: int) -> Image.Image:
    width, height = TRACE_ASPECT * side * OVERSAMPLING, side * OVERSAMPLING
    image = Image.new("RGB", (width, height), "white")
    across = np.linspace(0, width, sample.shape[1])
    for place, channel in enumerate(sample):
        down = (place + 0.95 - 0.9 * unit_range(channel)) * height / len(sample)
        points = np.column_stack([across, down]).ravel().tolist()
        ImageDraw.Draw(image).line(points, fill=COLOURS[place % len(COLOURS)], width=OVERSAMPLING)
    return image.reduce(OVERSAMPLING)


def unit_range(channel: np.ndarray) -> np.ndarray:
    known = channel[np.isfinite(channel)]
    spread = np.ptp(known) if len(known) else 0
    return (channel - known.min()) / spread if spread else channel * 0 + 0.5
