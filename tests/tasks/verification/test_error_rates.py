"""A quick form of benchmarks/gate_error_rates.py. Its bounds allow for the fewer comparisons."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def cell(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    return importlib.import_module("gate_error_rates").Cell


@pytest.mark.parametrize(("classes", "skewed"), [(2, True), (10, False)])
def test_on_100_labels_intervals_cover_the_truth_and_no_worse_model_wins(cell, classes, skewed):
    rates = cell(classes, skewed, 100).rates(20)
    assert min(rates["score covered"], rates["gain covered"]) >= 0.85
    assert rates["equal wins"] <= 0.05 and rates["worse wins"] == 0


def test_on_1000_labels_a_model_that_is_five_points_better_wins(cell):
    assert cell(2, False, 1000).rates(10)["better wins"] >= 0.8


def test_the_few_label_interval_counts_the_luck_of_the_draws(cell):
    assert cell(2, True, 6000).few_label_coverage(10) >= 0.8
