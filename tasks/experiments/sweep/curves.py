"""A sweep's curves, drawn together."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jepaflow.tasks.experiments.trial import Trial

# matplotlib has ten distinct colours; the points after those are grey, and past a hundred they would be a blur.
MAX_NAMED, MAX_DRAWN = 10, 100
MAX_NAME_LENGTH = 110


def curves_figure(points: Sequence[tuple[str, Sequence[Trial]]], score: str, target: float | None) -> Figure:
    """`points` are names with their seeds' trials, best first."""
    named = points[:MAX_NAMED]
    figure = Figure((12, 3.9 + 0.18 * len(named)), layout="constrained")
    panels = ((score, "step", "steps"), (score, "seconds", "seconds of training"), ("train/loss", "step", "steps"))
    for axes, (metric, clock, unit) in zip(figure.subplots(1, 3), panels, strict=True):
        for place, (_, trials) in reversed(list(enumerate(points[:MAX_DRAWN]))):
            _draw(axes, trials, metric, clock, f"C{place}" if place < MAX_NAMED else "0.8")
        if metric == score and target is not None:
            axes.axhline(target, color="black", linestyle=":", linewidth=1)
        losses = [value for line in axes.lines for value in np.asarray(line.get_ydata())]
        if metric != score and losses and min(losses) > 0 and max(losses) > 20 * min(losses):
            axes.set_yscale("log")
        axes.set_xlabel(unit)
        axes.set_title(metric, fontsize=10, parse_math=False)
    if len(points) > 1:
        handles = [Line2D([], [], color=f"C{place}") for place in range(len(named))]
        legend = figure.legend(handles, [""] * len(named), loc="outside lower center", fontsize=8, frameon=False)
        # Set afterwards, as plain text: matplotlib would hide a name that starts with _, and typeset one with $.
        for text, (name, _) in zip(legend.get_texts(), named, strict=True):
            text.set(text=name if len(name) <= MAX_NAME_LENGTH else f"{name[:MAX_NAME_LENGTH]}…", parse_math=False)
    return figure


def _draw(axes: Axes, trials: Sequence[Trial], metric: str, clock: str, colour: str) -> None:
    """The mean of the seeds that finished, in their range; each that diverged is dashed, and ends in a cross."""
    finished = [_curve(trial, metric, clock) for trial in trials if trial.status == "finished"]
    if finished:
        shortest = min(map(len, finished))  # a submission may end a trial early
        x, y = np.array([curve[:shortest] for curve in finished]).transpose(2, 0, 1)
        axes.plot(x.mean(0), y.mean(0), color=colour, linewidth=1.4)
        axes.fill_between(x.mean(0), y.min(0), y.max(0), color=colour, alpha=0.15, linewidth=0)
    for trial in trials:
        if trial.status == "diverged" and len(curve := _curve(trial, metric, clock)):
            axes.plot(*curve.T, "x--", color=colour, linewidth=1, markevery=[-1])


def _curve(trial: Trial, metric: str, clock: str) -> np.ndarray:
    """[evaluations, 2], up to the last before any divergence."""
    finite = (each for each in trial.evaluations if each.finite and metric in each.metrics)
    return np.array([(getattr(each, clock), each.metrics[metric]) for each in finite]).reshape(-1, 2)
