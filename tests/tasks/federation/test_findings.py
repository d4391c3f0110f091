import pytest

from jepaflow.tasks.faults.finding import Finding, Fix
from jepaflow.tasks.federation.findings import run_findings
from jepaflow.tasks.run.journal import Verdict


def traced(cause, severity, site=None):
    return Finding(cause=cause, severity=severity, site=site, evidence="From a trace.", fix=Fix(text="Mend it."))


def brief(findings):
    return [(finding.cause, finding.severity, finding.site) for finding in findings]


@pytest.fixture(scope="module")
def went_on(small_federation):
    return small_federation(steps=1, inject=[{"fault": "nan", "site": 1}]).train(1)


@pytest.fixture(scope="module")
def stopped(small_federation):
    return small_federation(sites=2, steps=1, inject=[{"fault": "nan"}]).train()


def test_one_sites_critical_cause_comes_first_but_does_not_block_the_others_model(went_on):
    from_traces = [traced("overfitting", "warning"), traced("lr_too_high", "critical", "site-1")]
    assert brief(run_findings(went_on.run, went_on.history, from_traces)) == [
        ("lr_too_high", "warning", "site-1"),
        ("nan", "warning", "site-1"),
        ("overfitting", "warning", None),
    ]


def test_a_lost_quorum_is_critical_after_the_faults_that_cost_it(stopped):
    assert brief(run_findings(stopped.run, stopped.history, [])) == [
        ("nan", "critical", "site-0"),
        ("nan", "critical", "site-1"),
        ("no_quorum", "critical", None),
    ]


def test_a_shared_cause_that_explains_the_rejections_comes_first_and_takes_them_in(stopped):
    from_traces = [traced("overfitting", "warning"), traced("lr_too_high", "warning")]
    findings = run_findings(stopped.run, stopped.history, from_traces)
    assert [finding.cause for finding in findings] == ["lr_too_high", "no_quorum", "overfitting"]
    assert (findings[0].severity, findings[0].consequences) == ("critical", ("nan",))


@pytest.mark.parametrize(("times", "severity"), [(1, "info"), (2, "warning")])
def test_a_borderline_rejection_is_an_alarm_only_when_it_recurs(went_on, times, severity):
    first, record = went_on.history
    close_call = Verdict(reason="collapse", evidence="just past the limit", borderline=True)
    record = record.model_copy(update={"entries": (record.entries[0].model_copy(update={"rejection": close_call}),)})
    assert brief(run_findings(went_on.run, [first, *[record] * times], [])) == [("collapse", severity, "site-0")]


def test_a_lone_sites_critical_finding_stays_critical(small_federation):
    finding = traced("code_bug", "critical", "site-0")
    assert run_findings(small_federation(sites=1).run, [], [finding]) == [finding]


def test_a_site_without_samples_is_named(small_federation):
    run = small_federation({"federation.partition": "by_class"}, sites=11).run
    assert brief(run_findings(run, [], [])) == [("no_samples", "warning", "site-10")]
