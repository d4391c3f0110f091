import io

import pytest

from jepaflow.tasks.evaluation.spectral.figures import MAX_ROWS, recoverability_figure, spectrum_figure
from jepaflow.tasks.evaluation.spectral.measures import SpectralMeasures
from jepaflow.tasks.evaluation.spectral.readout import Energy
from jepaflow.tasks.evaluation.spectral.recoverability import Recoverability

pytestmark = pytest.mark.filterwarnings("error")


def drawn(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return figure.axes[0]


def table_of(classes):
    row = (Energy(energy_ratio=0.75), Energy())
    table = {name: row for label, columns in classes.items() for name in (label, *columns)}
    return Recoverability(
        schedule="linear", timesteps=(None, 100), alpha_bars=(1, 0.9), table=table, classes=classes, warnings=()
    )


def test_the_spectrum_is_drawn_as_shares_beside_an_encoder_that_has_none():
    axes = drawn(spectrum_figure(SpectralMeasures(spectrum=(3, 1, 0), rankme=1.9), SpectralMeasures()))
    lines = {line.get_label(): list(line.get_ydata()) for line in axes.lines}
    assert lines == {"untrained: not measured": [], "trained: RankMe 1.9": [0.75, 0.25]}


def test_two_constant_encoders_still_give_a_figure():
    constant = SpectralMeasures(spectrum=(0, 0), rankme=0)
    assert drawn(spectrum_figure(constant, constant)).lines[1].get_label() == "trained: constant"


def test_a_name_that_looks_like_a_formula_stays_text():
    axes = drawn(recoverability_figure(table_of({r"$\nope{$": ()})))
    assert [tick.get_text() for tick in axes.get_yticklabels()] == [r"$\nope{$"]
    assert [text.get_text() for text in axes.texts] == ["0.75", "–"]


def test_one_hot_columns_give_way_to_whole_labels():
    axes = recoverability_figure(table_of({"a": tuple(f"a={n}" for n in range(99)), "b": ()})).axes[0]
    names = [tick.get_text() for tick in axes.get_yticklabels()]
    assert (names[0], names[-1], len(names)) == ("a", "b", MAX_ROWS)


def test_an_empty_table_says_so():
    assert "No attribute" in recoverability_figure(table_of({})).axes[0].texts[0].get_text()
