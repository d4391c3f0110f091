"""Pictures of the data, for the report."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from jepaflow.models.channel_groups import channel_groups
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.cache.selections import Chosen, read_selection
from jepaflow.tasks.data.modality import DROP_REASONS, MARKED, as_float
from jepaflow.tasks.data.prepared import PreparedData

THUMBNAIL_SIDE = 64
TRACE_ASPECT = 3
OVERSAMPLING = 3  # Pillow draws lines without smoothing them
COLOURS = ("#b03a2e", "#1f618d", "#1e8449", "#7d3c98")
MAX_TRACES = 6
KEPT_EXAMPLES = 4


def sample_pictures(x: np.ndarray, spec: InputSpec, side: int = THUMBNAIL_SIDE) -> list[bytes]:
    """One small PNG for each of the samples [n, *spec.shape], at most `side` pixels high."""
    pictures = []
    for sample in np.nan_to_num(x):
        content = io.BytesIO()
        (_thumbnail(sample, side) if len(spec.size) == 2 else _trace(sample[_shown(spec)], side)).save(content, "PNG")
        pictures.append(content.getvalue())
    return pictures


def _shown(spec: InputSpec) -> list[int]:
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
        down = (place + 0.95 - 0.9 * _unit(channel)) * height / len(sample)
        points = np.column_stack([across, down]).ravel().tolist()
        ImageDraw.Draw(image).line(points, fill=COLOURS[place % len(COLOURS)], width=OVERSAMPLING)
    return image.reduce(OVERSAMPLING)


def _unit(channel: np.ndarray) -> np.ndarray:
    known = channel[np.isfinite(channel)]
    spread = np.ptp(known) if len(known) else 0
    return (channel - known.min()) / spread if spread else channel * 0 + 0.5


def data_figure(data: PreparedData) -> Figure | None:
    """Windows that were kept, as the model sees them, and windows that were dropped, unfiltered. None for images."""
    if data.spec.rate is None:
        return None
    largest = max((part for site in data.sites for part in (site.train, site.holdout)), key=lambda part: part.count)
    rows = np.unique(np.linspace(0, largest.count - 1, min(KEPT_EXAMPLES, largest.count)).astype(np.int64))
    shown = [read_selection(largest)[rows]] + ([read_selection(data.dropped)] if data.dropped else [])
    windows = [chosen[np.array([row])] for chosen in shown for row in range(len(chosen.rows))]
    lines = max(1, (len(windows) + 1) // 2)
    figure = Figure(figsize=(9, (1 + 0.3 * len(_shown(data.spec))) * lines), layout="constrained")
    for place, window in enumerate(windows):
        _draw(figure.add_subplot(lines, 2, place + 1), window, data.spec)
    figure.supxlabel("seconds into the record", fontsize=9)
    return figure


def _draw(axes: Axes, window: Chosen, spec: InputSpec) -> None:
    x = as_float(window.dataset.read(window.column("pack"), window.column("row")))[0, _shown(spec)]
    seconds = window.column("start_seconds")[0] + np.arange(x.shape[1]) / (spec.rate or 1)
    for place, channel in enumerate(x):
        if channel.any():  # or it is absent
            axes.plot(seconds, 0.9 * _unit(channel) - place, color=COLOURS[place % len(COLOURS)], linewidth=0.7)
    reason = int(window.column("dropped")[0])
    verdict = f"dropped, {DROP_REASONS[reason]}" if reason else "kept"
    if MARKED in (window.dataset.table.dtype.names or ()) and (mark := int(window.column(MARKED)[0])):
        verdict += f", {DROP_REASONS[mark]}"
    name = window.dataset.names[window.column("name")[0]]
    axes.set_title(f"{verdict}: {name[-48:]}", loc="left", fontsize=9, parse_math=False)
    axes.set_yticks(
        0.45 - np.arange(len(x)), [spec.channels[place].upper() for place in _shown(spec)], parse_math=False
    )
    axes.set(xlim=(seconds[0], seconds[-1]), ylim=(0.9 - len(x), 1), facecolor="#f6f1ea" if reason else "white")
    axes.tick_params(labelsize=8, left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
