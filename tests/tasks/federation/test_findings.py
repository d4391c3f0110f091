import pytest

from jepaflow.tasks.faults.diagnosis import diagnose_run
from jepaflow.tasks.faults.finding import Finding, Fix
from jepaflow.tasks.federation.findings import SiteTraces, run_findings
from jepaflow.tasks.federation.loop import run_rounds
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


def raising(small_federation, round_by_site):
    inject = [
        {"fault": "inplace_operation", "site": site, "from_round": number, "to_round": number}
        for site, number in round_by_site.items()
    ]
    federation = small_federation({"federation.screening.enabled": False}, rounds=4, steps=2, inject=inject)
    folder, run = federation.folder, federation.run
    traces = SiteTraces(folder, [site.name for site in run.data.sites])
    history = list(run_rounds(folder, traces))
    return history, run_findings(run, history, diagnose_run(traces.through(len(history)), run.config))


def test_exceptions_at_two_sites_of_three_in_different_rounds_do_not_stop_the_run(small_federation):
    history, findings = raising(small_federation, {0: 1, 1: 3})
    assert [record.outcome for record in history] == ["applied"] * 5
    assert [finding for finding in brief(findings) if finding[1] != "info"] == [
        ("error", "warning", "site-0"),
        ("error", "warning", "site-1"),
    ]


def test_an_exception_at_most_sites_in_one_round_stops_the_run_and_is_named(small_federation):
    history, findings = raising(small_federation, {0: 2, 1: 2})
    assert [record.outcome for record in history] == ["applied", "applied", "stopped"]
    assert (findings[0].kind, findings[0].severity) == ("inplace_operation", "critical")
