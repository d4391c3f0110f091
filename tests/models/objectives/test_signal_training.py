"""Real rounds on real recordings."""

from pathlib import Path

import pytest

from jepaflow.configs.loading import load_config
from jepaflow.tasks.faults.diagnosis import diagnose_run
from jepaflow.tasks.federation.findings import SiteTraces

pytestmark = pytest.mark.slow

ROUNDS = 8
SMALL = {
    "data.holdout": 0.3,
    "data.signals.rate": 50,
    "model.width": 32,
    "model.depth": 4,
    "model.projector": [32, 8],
    "model.sigreg_directions": 16,
    "train.steps": 320,
    "train.lr": 1e-2,
    "train.threads": 1,
    "train.device": "cpu",
    "federation.rounds": ROUNDS,
}


@pytest.fixture
def train(shared_data, tmp_path, monkeypatch):
    monkeypatch.setenv("JEPAFLOW_WORKSPACE", str(tmp_path))
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    from harness import train_in_process

    def last_round_and_critical_causes(changes):
        records = [str(path) for path in sorted(shared_data.glob("bidmc/bidmc_1?_Signals.csv.gz"))]
        config = load_config("ecg-ppg", SMALL | {"data.source": records} | changes)
        trained = train_in_process(config)
        last = trained.history[-1]
        findings = diagnose_run(SiteTraces(trained.folder, ["site-0"]).through(last.round), config)
        return last, [finding.cause for finding in findings if finding.severity == "critical"]

    return last_round_and_critical_causes


def test_signals_that_agree_are_not_taken_for_collapse(train):
    last, causes = train({})
    assert (last.round, last.outcome, causes) == (ROUNDS, "applied", [])


def test_without_sigreg_the_run_collapses_and_is_stopped_early(train):
    last, causes = train({"model.sigreg_weight": 0})
    assert last.outcome == "stopped" and last.round < ROUNDS and causes[0] == "collapse"
