"""The report's figure of signal windows."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.cache.selections import Chosen, read_selection
from jepaflow.tasks.data.modality import DROP_REASONS, MARKED, as_float
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.data.thumbnails import COLOURS, shown_channels, unit_range

KEPT_EXAMPLES = 4


def data_figure(data: PreparedData) -> Figure | None:
    """Windows that were kept, as the model sees them, and windows that were dropped, unfiltered. None for images."""
    if data.spec.rate is None:
        return None
    largest = max((part for site in data.sites for part in (site.train, site.holdout)), key=lambda part: part.count)
    rows = np.unique(np.linspace(0, largest.count - 1, min(KEPT_EXAMPLES, largest.count)).astype(np.int64))
    shown = [read_selection(largest)[rows]] + ([read_selection(data.dropped)] if data.dropped else [])
    windows = [chosen[np.array([row])] for chosen in shown for row in range(len(chosen.rows))]
    lines = max(1, (len(windows) + 1) // 2)
    figure = Figure(figsize=(9, (1 + 0.3 * len(shown_channels(data.spec))) * lines), layout="constrained")
    for place, window in enumerate(windows):
        _draw(figure.add_subplot(lines, 2, place + 1), window, data.spec)
    figure.supxlabel("seconds into the record", fontsize=9)
    return figure


def _draw(axes: Axes, window: Chosen, spec: InputSpec) -> None:
    x = as_float(window.dataset.read(window.column("pack"), window.column("row")))[0, shown_channels(spec)]
    seconds = window.column("start_seconds")[0] + np.arange(x.shape[1]) / (spec.rate or 1)
    for place, channel in enumerate(x):
        if channel.any():  # or it is absent
            axes.plot(seconds, 0.9 * unit_range(channel) - place, color=COLOURS[place % len(COLOURS)], linewidth=0.7)
    reason = int(window.column("dropped")[0])
    verdict = f"dropped, {DROP_REASONS[reason]}" if reason else "kept"
    if MARKED in (window.dataset.table.dtype.names or ()) and (mark := int(window.column(MARKED)[0])):
        verdict += f", {DROP_REASONS[mark]}"
    name = window.dataset.names[window.column("name")[0]]
    axes.set_title(f"{verdict}: {name[-48:]}", loc="left", fontsize=9, parse_math=False)
    axes.set_yticks(
        0.45 - np.arange(len(x)), [spec.channels[place].upper() for place in shown_channels(spec)], parse_math=False
    )
    axes.set(xlim=(seconds[0], seconds[-1]), ylim=(0.9 - len(x), 1), facecolor="#f6f1ea" if reason else "white")
    axes.tick_params(labelsize=8, left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
