import pytest
import torch

from jepaflow.flows.runtime.executors.registry import executor_for
from jepaflow.tasks.federation.attempts import ask_site, site_request
from jepaflow.tasks.federation.findings import run_findings

NAME = "delta.projector.3.weight"


def deltas(federation, replies):
    return torch.stack([federation.store.get(reply.update).tensors[NAME] for reply in replies])


@pytest.fixture(scope="module")
def honest(small_federation):
    federation = small_federation(sites=5, steps=2)
    replies = federation.replies()
    return deltas(federation, replies), [reply.metrics for reply in replies]


def test_a_fault_changes_the_update_as_its_name_says_and_leaves_the_metrics(small_federation, honest):
    inject = [{"fault": fault, "site": site} for site, fault in enumerate(["sign_flip", "scale", "noise", "free_ride"])]
    federation = small_federation(sites=5, steps=2, inject=inject)
    replies = federation.replies()
    sent, (true, metrics) = deltas(federation, replies), honest
    assert torch.equal(sent[0], -true[0]) and torch.equal(sent[1], 10 * true[1]) and torch.equal(sent[4], true[4])
    assert (sent[2] - true[2]).norm() / true[2].norm() == pytest.approx(3, rel=0.2)
    assert sent[3].norm() / true[3].norm() == pytest.approx(0.01, rel=0.2)
    assert [reply.metrics for reply in replies] == metrics
    assert [reply.update for reply in federation.replies()] == [reply.update for reply in replies]


def test_colluders_build_their_updates_from_the_honest_ones(small_federation, honest):
    inject = [{"fault": "alie", "site": 3}, {"fault": "ipm", "site": "site-4", "strength": 0.5}]
    federation = small_federation(sites=5, steps=2, inject=inject)
    sent, seen = deltas(federation, federation.replies()), honest[0][:3]
    assert torch.equal(sent[:3], seen)
    torch.testing.assert_close(sent[3], seen.mean(0) - 1.5 * seen.std(0))
    torch.testing.assert_close(sent[4], -0.5 * seen.mean(0))


def test_damage_within_the_parity_costs_no_update_and_is_reported(small_federation):
    federation = small_federation(sites=1, inject=[{"fault": "corrupt_shard", "strength": 1}]).train(1)
    assert federation.rejections == {}
    (finding,) = run_findings(federation.run, federation.history, [])
    assert (finding.title, finding.severity, finding.site) == ("corrupt_shard (rebuilt)", "warning", "site-0")
    assert "data-000" in finding.evidence


@pytest.mark.slow
def test_workers_really_die_and_hang_and_a_retry_can_succeed(small_federation):
    inject = [{"fault": "crash", "site": 0, "strength": 1}, {"fault": "crash", "site": 1}, {"fault": "hang", "site": 2}]
    federation = small_federation({"federation.quorum": 0.3}, inject=inject)
    config = federation.run.config.federation
    configs = [config, config, config.model_copy(update={"deadline": 1.5, "retries": 0})]
    with executor_for(federation.run.config) as workers:
        replies = [
            ask_site(workers, site_request(federation.folder, federation.history, site), configs[site])
            for site in range(3)
        ]
    federation.close(federation.screen(replies))
    assert federation.rejections == {(1, 1): "crash", (1, 2): "hang"}
    findings = run_findings(federation.run, federation.history, [])
    assert [(one.cause, one.site) for one in findings] == [
        ("crash", "site-1"),
        ("hang", "site-2"),
        ("retried", "site-0"),
    ]
