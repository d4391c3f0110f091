"""The report's training curves, by site."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.faults.figures import needs_log_scale
from jepaflow.tasks.run.journal import RoundEvaluation, RoundRecord

# Each panel: the sites' metric, its title, and the held-out measure on the same scale.
PANELS = (
    ("loss", "Loss", "holdout/loss"),
    ("cosine", "Cosine of prediction and target", "holdout/cosine_similarity"),
    ("effective_rank", "Effective rank in a batch", None),
    (None, "Retrieval, held out", "holdout/matching"),
    (None, "Neighbour agreement, held out", "holdout/neighbour_agreement"),
)
# matplotlib has ten distinct colours; more sites than that are drawn alike.
MAX_NAMED_SITES = 10


def curve_figures(folder: RunFolder, names: Sequence[str], history: Sequence[RoundRecord]) -> list[Figure]:
    """One small figure a panel, so that they wrap on a narrow screen. A cross marks a rejected update."""
    paths = (folder.evaluation(record.round) for record in history)
    evaluations = [RoundEvaluation.read(path) for path in paths if path.exists()]
    figures: list[Figure] = []
    for metric, title, held_out in PANELS:
        figure = Figure((4.4, 2.9), layout="constrained")
        axes, legend = figure.subplots(), []
        for site, name in enumerate(names):
            entries = [(record.round, record.by_site[site]) for record in history if site in record.by_site]
            points = [(x, entry.reply.metrics[metric], entry) for x, entry in entries if metric in entry.reply.metrics]
            colour = f"C{site}" if len(names) <= MAX_NAMED_SITES else "0.7"
            if points:
                (line,) = axes.plot([x for x, _, _ in points], [y for _, y, _ in points], color=colour, linewidth=1.3)
                legend += [(line, name[:20])] if len(names) <= MAX_NAMED_SITES else []
            if rejected := [(x, y) for x, y, entry in points if not entry.accepted]:
                axes.plot(*zip(*rejected, strict=True), "x", color=colour)
        means = {record.round: record.metrics[metric] for record in history if metric and metric in record.metrics}
        if means and not axes.lines:  # secure aggregation shows only these
            legend.append((axes.plot(list(means), list(means.values()), linewidth=1.3)[0], "all sites"))
        # Round 0 would set the scale of a training curve: an untrained loss can be ten times the rest.
        shown = [each for each in evaluations if held_out in each.metrics and (each.round or metric is None)]
        if any(each.round for each in shown):
            values = [each.metrics[str(held_out)] for each in shown]
            (line,) = axes.plot([each.round for each in shown], values, "ko--", markersize=4, linewidth=1)
            legend.append((line, "held out"))
        if axes.lines:
            axes.set(title=title, xlabel="round")
            if metric == "loss" and needs_log_scale(axes.dataLim.intervaly):
                axes.set_yscale("log")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            if not figures and legend:
                _add_legend(figure, legend)
            figures.append(figure)
    return figures


def _add_legend(figure: Figure, entries: Sequence[tuple[Line2D, str]]) -> None:
    lines, names = zip(*entries, strict=True)
    legend = figure.axes[0].legend(lines, [""] * len(names), fontsize=8, ncols=1 + len(names) // 6, frameon=False)
    # Set afterwards, as plain text: matplotlib would hide a name that starts with _, and typeset one with $.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)
