"""Findings over several sites."""

import pytest
from torch.optim import Adam

from jepaflow.configs.loading import load_config
from jepaflow.tasks.faults.diagnosis import RULES, diagnose_run
from jepaflow.tasks.faults.finding import Finding, Fix, Rule, alarms

CONFIG = load_config("digits", {"train.lr": 5.0})


@pytest.fixture
def traces(fit, mlp):
    models = {5.0: mlp(), 3e-3: mlp()}
    return [fit(model, Adam(model.parameters(), rate), 50).trace for rate, model in models.items()]


def found(*traces):
    return alarms(diagnose_run({f"site-{index}": trace for index, trace in enumerate(traces)}, CONFIG))


def test_a_cause_at_most_sites_is_the_runs_and_has_a_config_fix(traces):
    diverged, healthy = traces
    (finding,) = found(diverged, healthy, diverged, diverged)
    assert (finding.cause, finding.site) == ("lr_too_high", None)
    assert 5e-4 < finding.fix.set["train.lr"] < 1e-2


def test_one_bad_site_is_named_and_changes_no_config(traces):
    diverged, healthy = traces
    (finding,) = found(healthy, healthy, diverged, healthy)
    assert (finding.cause, finding.site, finding.fix.set) == ("lr_too_high", "site-2", {})


def test_the_first_site_to_be_drawn_does_not_speak_for_the_rest(traces):
    assert [finding.site for finding in found(traces[0])] == ["site-0"]


def test_one_entry_gives_a_new_rule_its_symptoms_and_its_config_fix(traces, monkeypatch):
    def detect(history):
        yield Finding(cause="tiny_batch", severity="warning", evidence="A batch has 32 samples.", fix=Fix(text="More."))

    rule = Rule(detect, {"tiny_batch": {"lr_too_high"}}, lambda finding, history, config: {"train.batch_size": 256})
    monkeypatch.setitem(RULES, "tiny_batch", rule)
    (finding,) = found(traces[0], traces[0], traces[0])
    assert (finding.cause, finding.fix.set) == ("tiny_batch", {"train.batch_size": 256})
    assert "divergence" in finding.consequences
