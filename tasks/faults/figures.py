"""A trace as pictures, with each finding's onset marked."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from jepaflow.tasks.faults.finding import Finding, alarms
from jepaflow.tasks.faults.history import update_ratio
from jepaflow.tasks.faults.rules.dead_units import worst_layer
from jepaflow.tasks.faults.trace import Trace

MAX_NAMED_LAYERS, MAX_NAME_LENGTH = 40, 36
ONSET = "crimson"
# A log scale overflows beyond these.
SMALLEST, LARGEST = 1e-30, 1e30


def needs_log_scale(values: Iterable[float]) -> bool:
    """Whether the largest would flatten the rest, and a log scale can hold them all."""
    finite = [value for value in values if math.isfinite(value)]
    return bool(finite) and min(finite) > SMALLEST and 30 * min(finite) < max(finite) < LARGEST


def gradient_heat_map(trace: Trace, findings: Sequence[Finding]) -> Figure:
    """Layer × step. Each column is a snapshot; a cell is grey where there was no gradient, or none that was finite."""
    shots = trace.snapshots
    trained = {name: it.matrix for shot in shots for name, it in shot.layers.items() if it.trainable}
    names = [name for name, matrix in trained.items() if matrix] or list(trained)
    figure = Figure((8, 1.6 + 0.17 * min(len(names), MAX_NAMED_LAYERS)), layout="constrained")
    axes = figure.subplots()
    axes.set_title("Gradient norm by layer")
    cells = [[shot.layers[name].grad_norm if name in shot.layers else None for shot in shots] for name in names]
    values = np.array(cells, dtype=float)
    norms = np.ma.masked_where(~np.isfinite(values) | (values == 0), values.clip(SMALLEST, LARGEST))
    if not norms.count():
        axes.text(0.5, 0.5, "No gradient was recorded.", ha="center", transform=axes.transAxes)
        axes.set_axis_off()
        return figure
    scale = LogNorm(norms.min(), max(norms.max(), 10 * norms.min()))
    colours = colormaps["viridis"].with_extremes(bad="0.85")
    figure.colorbar(axes.imshow(norms, colours, scale, aspect="auto", interpolation="nearest"))
    rows = range(0, len(names), math.ceil(len(names) / MAX_NAMED_LAYERS))
    labels = [names[row].removesuffix(".weight")[-MAX_NAME_LENGTH:] for row in rows]
    axes.set_yticks(rows, labels, fontsize=7, parse_math=False)
    steps = [shot.step for shot in shots]
    columns = range(0, len(steps), math.ceil(len(steps) / 12))
    axes.set_xticks(columns, [str(steps[column]) for column in columns], fontsize=8)
    axes.set_xlabel("step")
    _mark(axes, [(float(np.searchsorted(steps, step)) - 0.5, name) for step, name in _onsets(findings)], named=True)
    return figure


def onset_curves(trace: Trace, findings: Sequence[Finding]) -> Figure:
    shots, steps = trace.snapshots, [shot.step for shot in trace.snapshots]
    features = [(shot.step, shot.representation) for shot in shots if shot.representation]
    panels: dict[str, Sequence[tuple[int, float | None]]] = {
        "Loss": [(point.step, point.loss) for point in trace.points],
        "Learning rate in force": [(point.step, point.lr) for point in trace.points],
        "Update ÷ weight, typical layer": list(zip(steps, map(update_ratio, shots), strict=True)),
        "Dead units, worst layer": [(shot.step, worst_layer(shot)[1]) for shot in shots],
        "Spread of the features": [(step, batch.spread) for step, batch in features],
        "Effective rank": [(step, batch.effective_rank) for step, batch in features],
        "Variance of the targets": [(step, batch.target_variance) for step, batch in features],
        "Cosine of prediction and target": [(step, batch.cosine) for step, batch in features],
    }
    curves = {
        title: [(x, y) for x, y in curve if y is not None and abs(y) < LARGEST] for title, curve in panels.items()
    }
    curves = {title: curve for title, curve in curves.items() if curve or title == "Loss"}
    rows = math.ceil(len(curves) / 2)
    figure = Figure((8, 2.1 * rows), layout="constrained")
    for index, (title, curve) in enumerate(curves.items()):
        axes = figure.add_subplot(rows, 2, index + 1, sharex=figure.axes[0] if index else None)
        values = [y for _, y in curve]
        axes.plot([x for x, _ in curve], values, linewidth=1, marker="." if len(curve) < 100 else "")
        axes.set_title(title, fontsize=10)
        axes.tick_params(labelsize=8)
        if needs_log_scale(values):
            axes.set_yscale("log")
        elif not any(values):
            axes.set_ylim(-0.05, 1)
        if index >= len(curves) - 2:
            axes.set_xlabel("step")
        _mark(axes, _onsets(findings), named=index == 0)
    if held_out := [(it.step, it.loss) for it in trace.validations if it.loss is not None and abs(it.loss) < LARGEST]:
        figure.axes[0].plot(*zip(*held_out, strict=True), "k.--", linewidth=1, label="held out")
        figure.axes[0].legend(fontsize=8, frameon=False)
    return figure


def _onsets(findings: Sequence[Finding]) -> list[tuple[float, str]]:
    return [(finding.step, finding.title) for finding in alarms(findings) if finding.step is not None]


def _mark(axes: Axes, onsets: Sequence[tuple[float, str]], *, named: bool) -> None:
    for place, (x, name) in enumerate(onsets):
        axes.axvline(x, color=ONSET, linewidth=1.2)
        if named:
            left, right = axes.get_xlim()
            label = axes.text(
                x,
                0.95 - 0.12 * place,
                f" {name} ",
                transform=axes.get_xaxis_transform(),
                ha="left" if x - left < right - x else "right",
                va="top",
                color=ONSET,
                fontsize=8,
                parse_math=False,
                bbox={"facecolor": "white", "alpha": 0.8, "edgecolor": "none", "pad": 1},
            )
            label.set_in_layout(False)
