import json
import math

import pytest

from jepaflow.configs.support.errors import IntegrityError
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.run.journal import RoundRecord, commit, read_journal, record_path, reopen, start_hash


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path)
    folder.start.write_text("{}")
    previous = start_hash(folder)
    for number, outcome in enumerate(["applied", "applied", "rolled_back", "stopped"]):
        fields = {"time": 0.1, "result": "r", "weights_hash": "w", "metrics": {"loss": math.nan, "lr": 1e-7}}
        previous = commit(folder, RoundRecord(round=number, previous=previous, outcome=outcome, **fields)).hash
    return folder


def test_records_come_back_as_strict_json_with_their_nans(folder):
    assert math.isnan(read_journal(folder)[1].metrics["loss"])
    assert json.loads(record_path(folder, 1).read_text(), parse_constant=pytest.fail)["format"] == 1


def test_an_edited_record_is_named(folder):
    path = record_path(folder, 2)
    path.write_text(path.read_text().replace("rolled_back", "applied"))
    with pytest.raises(IntegrityError, match="round 2"):
        read_journal(folder)


def test_a_record_that_was_edited_and_hashed_again_breaks_the_chain(folder):
    commit(folder, read_journal(folder)[1].model_copy(update={"result": "other"}))
    with pytest.raises(IntegrityError, match="does not follow from round 1"):
        read_journal(folder)


def test_a_missing_record_is_named(folder):
    record_path(folder, 1).unlink()
    with pytest.raises(IntegrityError, match="round 1"):
        read_journal(folder)


def test_reopening_sets_only_a_stopped_round_aside(folder):
    for _ in range(2):
        reopen(folder)
        assert [record.round for record in read_journal(folder)] == [0, 1, 2]
