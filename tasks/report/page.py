"""The report: one HTML page that needs nothing else."""

from collections.abc import Sequence

from jepaflow.configs.loading import config_yaml
from jepaflow.configs.support.own_code import short_name
from jepaflow.configs.support.pages import png_url, templates_beside
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.report import wording
from jepaflow.tasks.report.overview import answers, next_steps
from jepaflow.tasks.report.results import FigureRequest, Figures, Results
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.journal import RoundRecord
from jepaflow.tasks.run.summary import Summary, figure, run_title


def render_report(
    folder: RunFolder, run: Run, history: Sequence[RoundRecord], results: Results, summary: Summary
) -> str:
    environment = templates_beside(__file__, png=png_url, figure=figure, short=short_name)
    all_labelled = all(site.labelled.count >= site.train.count + site.holdout.count for site in run.data.sites)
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
        trained=results.trained,
        untrained=results.untrained,
        recovered=results.trained.recoverability if results.trained else None,
        figures=results.figures or _draw_here(folder, results),
    )


def _draw_here(folder: RunFolder, results: Results) -> Figures:
    from jepaflow.tasks.report.figures import draw_figures  # matplotlib, which most runs leave to a worker

    return draw_figures(FigureRequest.of(folder, results))
