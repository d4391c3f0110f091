"""Accuracy against wall time."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bench.table import GOAL

LINES = (
    ("jepaflow", "ours", "curve", "#0b6bcb", "-"),
    ("lightly + Flower, read at its best layer", "peer", "third_layer", "#c2410c", "-"),
)


def plot_race(path: Path, results: dict) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    many, few = figure.subplots(1, 2)
    for column, (axes, labels) in enumerate(((many, "10,000"), (few, "100")), start=1):
        for name, part, key, colour, style in LINES:
            curves = np.array([run[key] for run in results[part]["runs"]])
            mean = curves.mean(0)
            axes.plot(mean[:, 0], mean[:, column], style, color=colour, label=name)
            axes.scatter(curves[..., 0], curves[..., column], s=9, color=colour, alpha=0.6)
        baseline = np.mean([run["untrained"][column - 1] for run in results["ours"]["runs"]])
        axes.axhline(baseline, color="#0b6bcb", linewidth=0.8, linestyle="--", label="jepaflow's encoder, untrained")
        axes.set(xlabel="seconds since the command began", ylabel="test accuracy, %", title=f"{labels} labels")
        axes.set_xlim(left=0)
        axes.spines[["top", "right"]].set_visible(False)
    many.axhline(GOAL, color="grey", linewidth=0.8)
    figure.legend(*many.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
