import json
import shutil
from pathlib import Path

import pytest

from jepaflow.cli.audit import audit as audit_command
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.audit.audit import audit
from jepaflow.tasks.audit.rounds import replay, why_not_replayable
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.journal import commit, record_path
from jepaflow.tasks.sharding.store import Store

CHANGES = {"sharding.keep_rounds": 2, "federation.server_optimizer": "nesterov", "federation.compression": "int8"}


def summarise(folder, record):
    summary = {"status": "promoted", "journal_head": record.hash, "weights_hash": record.weights_hash}
    folder.summary.write_text(json.dumps(summary))


@pytest.fixture(scope="module")
def finished(small_federation):
    federation = small_federation(CHANGES, sites=2, rounds=4, steps=2).train()
    summarise(federation.folder, federation.history[-1])
    return federation


@pytest.fixture
def folder(finished, tmp_path):
    return RunFolder(Path(shutil.copytree(finished.folder.path, tmp_path / "runs" / finished.folder.id)))


def altered(folder, head=None, replays=False):
    return {(check.round, check.subject) for check in audit(folder, head, replays=replays).altered}


def turn_a_byte(path):
    content = bytearray(Path(path).read_bytes())
    content[-1] ^= 1
    Path(path).write_bytes(content)


def test_an_untouched_run_is_recomputed_and_replayed_as_far_as_it_is_kept(finished):
    checks = audit(finished.folder, finished.history[-1].hash).checks
    assert [check.detail for check in checks if check.result != "intact"] == [
        "rounds 1 to 2 were pruned (sharding.keep_rounds)"
    ]
    assert [check.round for check in checks if check.subject == "replay"] == [3, 3, 4, 4]
    assert [check.round for check in checks if check.subject == "aggregate"] == [None, 3, 4]


@pytest.mark.parametrize("shard", [0, -1], ids=["data", "parity"])
def test_one_changed_bit_in_an_update_names_its_round(finished, folder, shard):
    turn_a_byte(Store(str(folder.store)).shard_paths(finished.history[3].entries[1].reply.update)[shard])
    assert altered(folder) == {(3, "update")}


def test_objects_that_should_be_kept_and_are_missing_are_altered(finished, folder):
    Store(str(folder.store)).remove(finished.history[2].result)
    Store(str(folder.site_store(0))).remove(finished.history[4].entries[0].reply.state)
    assert altered(folder, replays=True) == {(2, "weights"), (4, "private state")}


def test_an_edited_record_breaks_the_chain_even_in_a_pruned_round(folder):
    path = record_path(folder, 1)
    path.write_text(path.read_text().replace('"applied"', '"rolled_back"'))
    assert altered(folder) == {(1, "chain")}


def test_an_edited_config_breaks_the_chain(folder):
    folder.start.write_text(folder.start.read_text().replace('"seed": 0', '"seed": 1'))
    assert altered(folder) == {(0, "chain")}


def test_a_journal_that_was_cut_off_does_not_match_the_summary(folder):
    record_path(folder, 4).unlink()
    assert (3, "summary") in altered(folder)


def test_a_record_rewritten_with_its_hash_and_the_summary_fails_the_aggregate_and_the_registry(finished, folder):
    last = finished.history[-1]
    entries = (last.entries[0].model_copy(update={"samples": 1}), last.entries[1])
    summarise(folder, commit(folder, last.model_copy(update={"entries": entries})))
    assert altered(folder) == {(4, "aggregate")}
    assert altered(folder, last.hash) == {(4, "aggregate"), (4, "registry")}


def test_an_accepted_update_that_training_does_not_give_fails_its_replay(small_federation):
    federation = small_federation(sites=1, steps=2)
    (reply,) = federation.replies()
    stored = federation.store.get(reply.update)
    stored.tensors["delta.projector.3.bias"][0] += 1e-6
    forged = federation.store.put(stored.tensors, federation.run.config.sharding, stored.metadata)
    federation.close(federation.screen([reply.model_copy(update={"update": forged})]))
    assert altered(federation.folder) == set()
    assert altered(federation.folder, replays=True) == {(1, "replay")}


def test_injected_faults_are_noted_and_are_not_alterations(small_federation):
    inject = [
        {"fault": "corrupt_shard", "site": 0},
        {"fault": "corrupt_shard", "site": 1, "strength": 1},
        {"fault": "scale", "site": 2, "strength": 1.1},
    ]
    report = audit(small_federation(steps=2, inject=inject).train(1).folder)
    assert report.altered == []
    noted = {(check.site, check.subject): check.detail for check in report.checks if check.result == "noted"}
    assert set(noted) == {("site-0", "update"), ("site-0", "replay"), ("site-1", "update"), ("site-2", "replay")}
    assert "accepted, but is not what honest training" in noted["site-2", "replay"]


def test_other_hardware_or_absent_data_skips_the_replay(finished):
    run = finished.run
    elsewhere = run.model_copy(update={"environment": run.environment.model_copy(update={"processor": "Z80"})})
    assert "processor was Z80" in why_not_replayable(elsewhere)
    moved = Run.model_validate_json(run.model_dump_json().replace(run.data.sites[0].train.path, "absent"))
    assert replay(finished.folder, moved, finished.history[:4], finished.history[4].entries[0]).result == "skipped"


def test_the_command_exits_3_and_names_the_round(finished, folder, monkeypatch):
    monkeypatch.setenv("JEPAFLOW_WORKSPACE", str(folder.path.parents[1]))
    assert audit_command("last", skip_replay=True).exit_code == 0
    turn_a_byte(Store(str(folder.store)).shard_paths(finished.history[4].result)[0])
    result = audit_command("last", skip_replay=True)
    assert (result.exit_code, result.data["altered_rounds"]) == (3, [4])
    assert "altered: round 4, weights" in result.text
