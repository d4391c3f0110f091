"""Drawing the report's figures. It takes seconds, so a worker can do it while the model is registered."""

import io
import warnings
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from jepaflow.configs.support.pages import png_url
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.data.figures import data_figure
from jepaflow.tasks.evaluation.spectral.figures import recoverability_figure, spectrum_figure
from jepaflow.tasks.faults.figures import gradient_heat_map, onset_curves
from jepaflow.tasks.report.curves import curve_figures
from jepaflow.tasks.report.results import Drawn, FigureRequest, Figures
from jepaflow.tasks.run.description import finetuning_folder, load_run
from jepaflow.tasks.run.jobs import Heartbeat
from jepaflow.tasks.run.journal import read_journal

STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9,
}
DOTS_AN_INCH, CSS_PIXELS_AN_INCH = 130, 100


def draw_figures(request: FigureRequest, heartbeat: Heartbeat = lambda: None) -> Figures:
    folder = RunFolder(Path(request.run_folder))
    data, stage, trace = load_run(folder).data, finetuning_folder(folder), request.trace
    names = [site.name for site in data.sites]
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.simplefilter("ignore")  # glyphs that the font lacks, and axes without finite values
        tuning = curve_figures(stage, names, read_journal(stage))[:1] if request.finetuned else []
        samples = data_figure(data) if data.readable else None
        faults = [draw(trace, request.findings) for draw in (onset_curves, gradient_heat_map)] if trace else []
        return Figures(
            curves=tuple(map(_drawn, curve_figures(folder, names, read_journal(folder)))),
            finetuning=tuple(map(_drawn, tuning)),
            spectrum=_drawn(spectrum_figure(*request.spectra)) if request.spectra else None,
            recoverability=_drawn(recoverability_figure(request.recoverability)) if request.recoverability else None,
            data=_drawn(samples) if samples else None,
            traced_site=request.site,
            faults=tuple(map(_drawn, faults)),
        )


def _drawn(figure: Figure) -> Drawn:
    # The default labels are typeset as mathematics, which takes a fifth of the time.
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis) if axis.get_scale() == "log"):
        axis.set(major_formatter=LogFormatter(), minor_formatter=LogFormatter())
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DOTS_AN_INCH)
    width = int(figure.get_figwidth() * CSS_PIXELS_AN_INCH)
    return Drawn(url=png_url(buffer.getvalue()), width=width, title=figure.axes[0].get_title())
