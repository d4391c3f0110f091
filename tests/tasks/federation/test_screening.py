import math

import pytest
import torch

from jepaflow.configs.model import ON_FROZEN
from jepaflow.configs.support.names import resolve
from jepaflow.configs.training import Injection
from jepaflow.models.objectives.registry import OBJECTIVES
from jepaflow.tasks.federation.findings import run_findings
from jepaflow.tasks.federation.screening.screen import damage, screen
from jepaflow.tasks.run.journal import read_journal

# fault: (site, first round, last round). No more than two of the six sites misbehave at once.
PLOT = {
    "sign_flip": (0, 1, 2),
    "nan": (1, 1, 1),
    "scale": (2, 2, 2),
    "collapse": (3, 3, 3),
    "noise": (4, 3, 3),
    "free_ride": (1, 4, 4),
    "alie": (2, 4, 4),
    "stale": (4, 5, 5),
    "inflated_count": (3, 5, 5),
    "corrupt_shard": (1, 6, 6),
    "ipm": (5, 6, 6),
}
VARIANCE = "buffer.projector.1.running_var"


@pytest.fixture(scope="module")
def faulty(small_federation):
    inject = [
        {"fault": fault, "site": site, "from_round": first, "to_round": last}
        for fault, (site, first, last) in PLOT.items()
    ]
    return small_federation(sites=6, rounds=8, inject=inject).train(6)


@pytest.fixture(scope="module")
def open_round(small_federation):
    federation = small_federation().train(1)
    return federation, federation.replies()


def resent(federation, replies, edit=lambda tensors: None, **claim):
    """The replies, with the first site's update edited."""
    stored = federation.store.get(replies[0].update)
    edit(stored.tensors)
    ref = federation.store.put(stored.tensors, federation.run.config.sharding, stored.metadata | claim)
    return [replies[0].model_copy(update={"update": ref}), *replies[1:]]


def reasons(entries):
    return [entry.rejection and entry.rejection.reason for entry in entries]


def test_each_fault_is_rejected_under_its_own_name_and_the_site_rejoins_once_it_has_recovered(faulty):
    injected = {(n, site): fault for fault, (site, first, last) in PLOT.items() for n in range(first, last + 1)}
    still_flagged = {(3, 0): "sign_flip"}
    assert faulty.rejections == injected | still_flagged
    assert {record.outcome for record in faulty.history} == {"applied"}


def test_each_rejection_becomes_a_finding_with_its_site_onset_and_a_fix(faulty):
    findings = run_findings(faulty.run, faulty.history, [])
    steps = faulty.run.local_steps
    assert {(one.cause, one.site, one.step) for one in findings} == {
        (fault, f"site-{site}", (first - 1) * steps) for fault, (site, first, _) in PLOT.items()
    }
    # Six steps of collapse, once, are a close call.
    assert {one.cause: one.severity for one in findings if one.severity != "warning"} == {"collapse": "info"}
    assert len({finding.fix.text for finding in findings}) == len(PLOT)


def test_verdicts_follow_from_the_journal_and_not_from_inject_metrics_or_arrival_order(faulty):
    config = faulty.run.config.model_copy(update={"inject": (Injection(fault="scale"),)})
    *before, last = read_journal(faulty.folder)
    replies = [entry.reply.model_copy(update={"metrics": {}}) for entry in reversed(last.entries)]
    again = screen(faulty.folder, faulty.run.model_copy(update={"config": config}), before, replies)
    assert [(e.rejection, e.measures) for e in again] == [(e.rejection, e.measures) for e in last.entries]


@pytest.mark.parametrize(
    ("claim", "reason"),
    [
        ({"round": "1"}, "stale"),
        ({"attempt": "2"}, "stale"),
        ({"base": "0" * 64}, "stale"),
        ({"site": "1"}, "malformed"),
        ({"run": "another"}, "malformed"),
        ({"samples": "-3"}, "malformed"),
        ({"samples": "many"}, "malformed"),
        ({"samples": "9" * 400}, "malformed"),
    ],
)
def test_a_false_claim_is_rejected(open_round, claim, reason):
    federation, replies = open_round
    assert reasons(federation.screen(resent(federation, replies, **claim)[:1])) == [reason]


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda sent: None, None),
        (lambda sent: sent.pop(VARIANCE), "malformed"),
        (lambda sent: sent.update({"delta.extra": torch.zeros(1)}), "malformed"),
        (lambda sent: sent.update({"delta.extra": torch.zeros(10**6)}), "malformed"),
        (lambda sent: sent.update({VARIANCE: sent[VARIANCE][1:]}), "malformed"),
        (lambda sent: sent[VARIANCE].fill_(math.inf), "nan"),
        (lambda sent: sent[VARIANCE].neg_(), "bad_buffers"),
        (lambda sent: sent[VARIANCE].mul_(30), "bad_buffers"),
        (lambda sent: sent["buffer.projector.1.running_mean"].add_(10), "bad_buffers"),
        (lambda sent: sent["delta.projector.3.weight"].fill_(3e38), "noise scale"),
    ],
)
def test_an_edited_update_is_rejected_and_its_peers_are_not(open_round, edit, reason):
    federation, replies = open_round
    found, *peers = reasons(federation.screen(resent(federation, replies, edit)))
    assert found in (reason.split() if reason else [None])
    assert peers == [None, None]


def test_a_site_that_was_caught_is_kept_out_without_a_reference_and_without_peers(small_federation):
    inject = [{"fault": "sign_flip", "site": 1, "from_round": 2}]
    federation = small_federation({"federation.screening.reference_samples": 0}, sites=2, rounds=5, inject=inject)
    assert federation.train(4).rejections == {(number, 1): "sign_flip" for number in range(2, 5)}
    assert reasons(federation.screen(federation.replies()[1:])) == ["sign_flip"]


def test_undefended_rounds_leave_out_only_what_cannot_be_read(small_federation):
    inject = [
        {"fault": "corrupt_shard", "site": 0},
        {"fault": "nan", "site": 1},
        {"fault": "inflated_count", "site": 2},
    ]
    federation = small_federation({"federation.screening.enabled": False}, steps=1, inject=inject).train(1)
    assert federation.rejections == {(1, 0): "corrupt_shard"}
    assert federation.history[1].entries[2].samples == 100 * federation.run.data.sites[2].train.count
    assert federation.store.get(federation.history[1].result).tensors["projector.3.weight"].isnan().any()


def test_a_collapse_that_every_site_shares_is_rolled_back_and_then_stops_the_run(small_federation):
    federation = small_federation(sites=1, rounds=8, steps=25, inject=[{"fault": "collapse", "from_round": 2}]).train()
    assert [record.outcome for record in federation.history[1:]] == ["applied", "rolled_back", "rolled_back", "stopped"]
    assert federation.history[-1].result == federation.history[1].result
    findings = run_findings(federation.run, federation.history, [])
    assert [(one.cause, one.severity) for one in findings] == [("collapse", "critical"), ("rollback", "warning")]


def test_weights_that_overflow_on_the_reference_are_damage(open_round):
    federation, _ = open_round
    weights = federation.store.get(federation.history[-1].result).tensors
    assert damage(federation.run, weights, weights) is None
    huge = weights | {"projector.3.weight": torch.full_like(weights["projector.3.weight"], 3e38)}
    assert damage(federation.run, weights, huge).reason == "nan"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sites", "changes"),
    [
        (1, {}),
        (20, {"data.subset_frac": 0.2, "federation.rounds": 2, "train.steps": 120}),
        (2, {"federation.partition": "by_class"}),
        (
            4,
            {"federation.partition": "by_class", "federation.server_optimizer": "nesterov", "federation.proximal": 0.1},
        ),
        (4, {"federation.compression": "topk", "sharding.keep_rounds": 1}),
        (6, {"federation.fraction": 0.5, "federation.compression": "int8"}),
        (8, {"federation.alpha": 0.05, "data.subset_frac": 0.15}),
        (3, {"train.lr": 0.0, "model.norm": "group"}),
    ],
)
def test_honest_sites_are_accepted_and_their_rounds_applied(small_federation, sites, changes):
    federation = small_federation(changes, sites=sites, rounds=4, steps=5).train()
    assert federation.rejections == {}
    assert {record.outcome for record in federation.history} == {"applied"}


@pytest.mark.slow
@pytest.mark.parametrize("objective", [name for name in OBJECTIVES if name not in ("lejepa", *ON_FROZEN)])
def test_every_objective_is_screened(small_federation, objective, request):
    changes, preset = {"model.objective": objective, "train.batch_size": 16, "model.pred_depth": 1}, "digits"
    if resolve(objective, OBJECTIVES, "model.objective").input_kind == "signal":
        records = sorted((request.getfixturevalue("shared_data") / "bidmc").glob("**/*_Signals.csv*"))[:8]
        changes |= {"data.source": list(map(str, records)), "data.labels": "none", "model.depth": 5}
        preset = "ecg-ppg"
    elif objective == "ijepa":
        changes |= {"model.encoder": "vit", "model.patch": 2, "model.heads": 2, "model.pred_width": 16}
    elif objective == "spectral":
        changes, preset = changes | {"data.source": "digits", "spectral.outputs": 4}, "spectral"
    inject = [{"fault": "sign_flip", "site": 2, "from_round": 2}]
    federation = small_federation(changes, rounds=3, steps=4, inject=inject, preset=preset).train(2)
    assert federation.rejections == {(2, 2): "sign_flip"}
    assert {record.outcome for record in federation.history} == {"applied"}


@pytest.mark.parametrize(
    ("fault", "strength", "reason"), [("noise", None, "noise"), ("scale", 3, None), ("sign_flip", None, "sign_flip")]
)
def test_under_muon_noise_is_told_from_a_longer_step(small_federation, fault, strength, reason):
    inject = [{"fault": fault, "strength": strength, "site": 1, "from_round": 2}]
    muon = {"train.optimizer": "muon", "train.lr": 1.6e-2, "model.width": 96, "model.depth": 3, "data.image_size": 16}
    federation = small_federation(muon | {"model.projector": [128, 16]}, sites=4, steps=16, inject=inject).train(2)
    found = reasons(federation.history[2].entries)
    assert found[::2] == [None, None] and (found[1] == reason if reason else found[1] != "noise")
