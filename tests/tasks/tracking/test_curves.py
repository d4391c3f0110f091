from types import SimpleNamespace

import pytest

from jepaflow.configs.workspace import Workspace
from jepaflow.tasks.tracking.curves import curve_figures
from jepaflow.tasks.verification.evaluation import RoundEvaluation


@pytest.mark.parametrize(("evaluated", "curves"), [((0,), []), ((0, 2), [[0, 2]])])
def test_the_untrained_measure_alone_makes_no_curve(tmp_path, evaluated, curves):
    folder = Workspace(tmp_path).run_folder("0" * 32)
    for number in evaluated:
        RoundEvaluation(round=number, metrics={"holdout/matching": 0.3}).write(folder.evaluation(number))
    figures = curve_figures(folder, [], [SimpleNamespace(round=number) for number in range(3)])
    assert [list(figure.axes[0].lines[0].get_xdata()) for figure in figures] == curves
