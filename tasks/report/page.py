"""The report: one HTML page that needs nothing else."""

import base64
import io
import warnings
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure

from jepaflow.configs.loading import config_yaml
from jepaflow.configs.support.own_code import short_name
from jepaflow.configs.support.pages import templates_beside
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.data.figures import data_figure
from jepaflow.tasks.evaluation.spectral.figures import recoverability_figure, spectrum_figure
from jepaflow.tasks.faults.figures import gradient_heat_map, onset_curves
from jepaflow.tasks.report import wording
from jepaflow.tasks.report.curves import curve_figures
from jepaflow.tasks.report.overview import answers, next_steps
from jepaflow.tasks.report.results import Results
from jepaflow.tasks.run.description import Run, finetuning_folder
from jepaflow.tasks.run.journal import RoundRecord, read_journal
from jepaflow.tasks.run.summary import Summary, figure, run_title

STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9,
}


def render_report(
    folder: RunFolder, run: Run, history: Sequence[RoundRecord], results: Results, summary: Summary
) -> str:
    environment = templates_beside(__file__, png=_data_url, figure=figure, short=short_name)
    trained, untrained = results.trained, results.untrained
    names, stage = [site.name for site in run.data.sites], finetuning_folder(folder)
    all_labelled = all(site.labelled.count >= site.train.count + site.holdout.count for site in run.data.sites)
    recovered = trained.recoverability if trained else None
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.simplefilter("ignore")  # glyphs that the font lacks, and axes without finite values
        return environment.get_template("report.html.jinja").render(
            summary=summary,
            run=run,
            rounds=history[1:],
            wording=wording,
            title=run_title(summary.name, summary.run_id),
            answers=list(answers(summary)),
            next_steps=list(next_steps(summary, run.config, is_fit=run.is_fit, all_labelled=all_labelled)),
            config=config_yaml(run.config),
            neighbours=results.neighbours,
            trained=trained,
            untrained=untrained,
            recovered=recovered,
            curves=curve_figures(folder, names, history),
            finetuning_curves=curve_figures(stage, names, read_journal(stage))[:1] if summary.finetuning else [],
            spectrum=spectrum_figure(trained.spectral, untrained.spectral) if trained and untrained else None,
            recoverability=recoverability_figure(recovered) if recovered else None,
            data_figure=data_figure(run.data) if run.data.readable else None,
            **_fault_figures(results),
        )


def _fault_figures(results: Results) -> dict[str, object]:
    """For the site of the most likely cause, or else the first."""
    blamed = (finding.site for finding in results.findings if finding.site and finding.site in results.traces)
    site = next(blamed, next(iter(results.traces), None))
    if site is None:
        return {"traced_site": None, "fault_figures": []}
    findings = [finding for finding in results.findings if finding.site in (None, site)]
    figures = [draw(results.traces[site], findings) for draw in (onset_curves, gradient_heat_map)]
    return {"traced_site": site, "fault_figures": figures}


def _data_url(picture: Figure | bytes) -> str:
    if isinstance(picture, Figure):
        buffer = io.BytesIO()
        picture.savefig(buffer, format="png", dpi=130)
        picture = buffer.getvalue()
    return f"data:image/png;base64,{base64.b64encode(picture).decode()}"
