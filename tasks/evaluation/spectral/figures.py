"""The spectral stage's two figures."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jepaflow.tasks.evaluation.spectral.measures import SpectralMeasures
from jepaflow.tasks.evaluation.spectral.recoverability import Recoverability

MAX_ROWS = 40
MAX_NAME_LENGTH = 36
# Beyond this many timesteps a cell is too narrow for its number.
MAX_NUMBERED_COLUMNS = 14


def spectrum_figure(trained: SpectralMeasures, untrained: SpectralMeasures) -> Figure:
    """The covariance spectrum and the views' canonical correlations, each against the untrained encoder's."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    spectrum, correlations = figure.subplots(1, 2)
    for name, measures, colour, dashes in (("untrained", untrained, "0.5", "--"), ("trained", trained, "C0", "-")):
        shares = np.array([value for value in measures.spectrum if value > 0]) / sum(measures.spectrum)
        note = f"RankMe {measures.rankme:.1f}" if len(shares) else "constant" if measures.spectrum else "not measured"
        _by_rank(spectrum, shares, f"{name}: {note}", colour, dashes)
        note = f"LiDAR {measures.lidar:.1f}" if math.isfinite(measures.lidar) else "not measured"
        _by_rank(correlations, np.array(measures.canonical_correlations), f"{name}: {note}", colour, dashes)
    spectrum.set(title="Covariance spectrum", xlabel="rank", ylabel="share of the variance")
    if trained.rankme > 0 or untrained.rankme > 0:
        spectrum.set(xscale="log", yscale="log")
    correlations.set(title="Agreement between two views", xlabel="rank", ylabel="canonical correlation", ylim=(0, 1.02))
    for axes in (spectrum, correlations):
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _by_rank(axes: Axes, values: np.ndarray, label: str, colour: str, dashes: str) -> None:
    marker = "o" if len(values) == 1 else ""
    axes.plot(np.arange(1, len(values) + 1), values, label=label, color=colour, linestyle=dashes, marker=marker)


def recoverability_figure(recoverability: Recoverability) -> Figure:
    """Attribute × timestep. Where the rows do not all fit, one-hot columns give way to whole labels."""
    table, labels = recoverability.table, recoverability.classes
    kept = set(sorted(table, key=lambda name: name not in labels)[:MAX_ROWS])
    names, levels = [name for name in table if name in kept], len(recoverability.timesteps)
    figure = Figure(figsize=(min(12, 4.5 + 0.6 * levels), 1.6 + 0.27 * max(3, len(names))), layout="constrained")
    axes = figure.subplots()
    if not names:
        axes.set_axis_off()
        axes.text(0.5, 0.5, "No attribute could be measured.", ha="center")
        return figure
    ratios = np.array([[energy.energy_ratio for energy in table[name]] for name in names])
    figure.colorbar(axes.imshow(ratios, cmap="Blues", vmin=0, vmax=1, aspect="auto"), label="energy ratio")
    axes.set_yticks(range(len(names)), [_shortened(name) for name in names], parse_math=False)
    for name, tick in zip(names, axes.get_yticklabels(), strict=True):
        tick.set_fontweight("bold" if name in labels else "normal")
    ticks = [
        f"{'clean' if timestep is None else timestep}\n{alpha_bar:.2g}"
        for timestep, alpha_bar in zip(recoverability.timesteps, recoverability.alpha_bars, strict=True)
    ]
    stride = math.ceil(levels / MAX_NUMBERED_COLUMNS)
    axes.set_xticks(range(0, levels, stride), ticks[::stride], fontsize=9)
    if stride == 1:
        for (row, column), ratio in np.ndenumerate(ratios):
            text = f"{ratio:.2f}" if math.isfinite(ratio) else "–"
            axes.text(column, row, text, ha="center", va="center", fontsize=8, color="w" if ratio > 0.6 else "k")
    shown = f" ({len(names)} of {len(table)} attributes)" if len(names) < len(table) else ""
    axes.set(title=f"Recoverability{shown}", xlabel=f"timestep and ᾱ ({recoverability.schedule} schedule)")
    return figure


def _shortened(name: str) -> str:
    """Keeps both ends, since the classes of one label differ at the end."""
    half = MAX_NAME_LENGTH // 2
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[: half - 1]}…{name[-half:]}"
