from types import SimpleNamespace

import pytest

from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.report.curves import curve_figures
from jepaflow.tasks.run.journal import RoundEvaluation


@pytest.mark.parametrize(("evaluated", "curves"), [((0,), []), ((0, 2), [[0, 2]])])
def test_the_untrained_measure_alone_makes_no_curve(tmp_path, evaluated, curves):
    folder = Workspace(tmp_path).run_folder("0" * 32)
    for number in evaluated:
        path = folder.evaluation(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(RoundEvaluation(round=number, metrics={"holdout/matching": 0.3}).model_dump_json())
    figures = curve_figures(folder, [], [SimpleNamespace(metrics={}, round=number) for number in range(3)])
    assert [list(figure.axes[0].lines[0].get_xdata()) for figure in figures] == curves


@pytest.mark.parametrize(
    ("losses", "scale"),
    [((0.3, 0.1), "linear"), ((0.1, 3e7, float("nan")), "log"), ((-1.0, 3e7), "linear"), ((float("inf"),), "linear")],
)
def test_a_diverging_site_does_not_flatten_the_loss_panel(tmp_path, losses, scale):
    entries = [SimpleNamespace(accepted=True, reply=SimpleNamespace(metrics={"loss": loss})) for loss in losses]
    history = [SimpleNamespace(metrics={}, round=number, by_site={0: entry}) for number, entry in enumerate(entries, 1)]
    (figure,) = curve_figures(Workspace(tmp_path).run_folder("0" * 32), ["north"], history)
    figure.savefig(tmp_path / "loss.png", dpi=30)
    assert figure.axes[0].get_yscale() == scale


def test_under_secure_aggregation_the_mean_loss_is_drawn(tmp_path):
    history = [SimpleNamespace(round=number, by_site={}, metrics={"loss": 1 / number}) for number in (1, 2)]
    (figure,) = curve_figures(Workspace(tmp_path).run_folder("0" * 32), ["north"], history)
    assert list(figure.axes[0].lines[0].get_ydata()) == [1, 0.5]
