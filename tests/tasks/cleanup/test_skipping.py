import time

import pytest

from jepaflow.cli.runs import runs
from jepaflow.configs.loading import load_config
from jepaflow.tasks.cleanup.skipping import Inputs, NothingToDo, record_skip, single_instance

CONFIG = load_config("digits")


def is_skipped(workspace, config=CONFIG, data="monday"):
    try:
        Inputs.of(config, data).require_change(workspace)
    except NothingToDo:
        return True
    return False


@pytest.mark.parametrize("status", ["promoted", "registered", "rejected", "aborted", "failed", None])
def test_only_a_run_that_reached_a_verdict_is_not_repeated(workspace, past_run, status):
    Inputs.of(CONFIG, "monday").save(past_run(CONFIG, status))
    assert is_skipped(workspace) == (status in ("promoted", "registered", "rejected"))


def test_data_and_config_are_changes_but_the_schedule_and_the_webhook_are_not(workspace, past_run):
    Inputs.of(CONFIG, "monday").save(past_run(CONFIG, "promoted"))
    assert not is_skipped(workspace, data="tuesday")
    assert not is_skipped(workspace, load_config(CONFIG, ["seed=1"]))
    assert is_skipped(workspace, load_config(CONFIG, ["schedule.interval=1h", "notify.webhook=$HOOK"]))


def test_the_comparison_is_with_the_last_run_of_the_same_config(workspace, past_run):
    other = load_config(CONFIG, ["name=other"])
    for config, data in ((CONFIG, "monday"), (CONFIG, "tuesday"), (other, "monday")):
        Inputs.of(config, data).save(past_run(config, "promoted"))
    assert (is_skipped(workspace, data="monday"), is_skipped(workspace, data="tuesday")) == (False, True)


@pytest.mark.parametrize(("key", "name", "suffix"), [("model.encoder", "a.py", ":Net"), ("model.init", "a.st", "")])
def test_a_file_that_the_config_names_is_followed(workspace, past_run, tmp_path, key, name, suffix):
    (tmp_path / name).write_text("one")
    config = load_config(CONFIG, {key: f"{tmp_path / name}{suffix}"})
    Inputs.of(config, "monday").save(past_run(config, "promoted"))
    assert is_skipped(workspace, config)
    (tmp_path / name).write_text("two")
    assert not is_skipped(workspace, config)


def test_unattended_runs_of_one_name_and_data_do_not_overlap(workspace):
    with (
        single_instance(CONFIG, workspace),
        single_instance(load_config(CONFIG, ["data.source=elsewhere"]), workspace),
        pytest.raises(NothingToDo, match="still going"),
        single_instance(load_config(CONFIG, ["seed=1"]), workspace),
    ):
        pass
    with single_instance(CONFIG, workspace):
        pass


def test_runs_shows_the_latest_skip_and_last_is_still_the_run_that_trained(workspace, past_run):
    trained = past_run(CONFIG, "promoted")
    for _ in range(3):
        skip = record_skip(CONFIG, NothingToDo("Nothing new."), workspace, time.time())
        time.sleep(0.02)
    listed = [(run["run_id"], run["status"]) for run in runs().data["runs"]]
    assert listed == [(skip.run_id, "skipped"), (trained.id, "promoted")]
    assert workspace.find_run("last") == trained


@pytest.mark.parametrize("content", ["{", '{"format": 2}'])
def test_a_summary_that_cannot_be_read_is_listed_so_and_is_no_reason_to_skip(workspace, past_run, content):
    folder = past_run(CONFIG, "promoted")
    Inputs.of(CONFIG, "monday").save(folder)
    folder.summary.write_text(content)
    assert [run["status"] for run in runs().data["runs"]] == ["unreadable"]
    assert not is_skipped(workspace)
