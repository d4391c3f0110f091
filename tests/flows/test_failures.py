"""Sites that die or hang, and coordinators that are killed, interrupted or out of disk."""

import json
import resource
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

import jepaflow
from jepaflow.tasks.run.journal import read_journal
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.tracking.client import mlflow_client

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stateful(small):
    """Every kind of state that resume must restore: Adam, EMA, server momentum and error feedback."""
    return small(
        "resumed",
        model={"objective": "ijepa", "encoder": "vit", "width": 24, "depth": 1, "pred_depth": 1, "pred_width": 24},
        train={"steps": 360, "batch_size": 16, "lr": 1e-3},
        federation={"sites": 3, "rounds": 12, "server_optimizer": "nesterov", "compression": "topk", "fraction": 0.6},
        sharding={"keep_rounds": 2},
    )


def test_a_run_that_is_killed_interrupted_and_out_of_disk_ends_as_an_unbroken_one(
    workspace, stateful, command, eventually, processes_of, tmp_path, monkeypatch
):
    unbroken = jepaflow.run(stateful)
    (tmp_path / "config.yaml").write_text(json.dumps(stateful))
    monkeypatch.setenv("TEST_MARK", mark := uuid.uuid4().hex)

    def broken(arguments, after_round, inject):
        # Tests started in the background ignore SIGINT, and the run would inherit that.
        line = ["env", "--default-signal=INT", sys.executable, "-P", "-m", "jepaflow", "run", *arguments, "--json"]
        with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
            folder = eventually(lambda: (last := workspace.runs()[0]).id != unbroken.run_id and last)
            eventually(lambda: folder.is_live() and len(list(folder.journal.glob("round-*"))) > after_round)
            inject(process, folder)
            output = process.stdout.read()
        eventually(lambda: not processes_of("TEST_MARK", mark))
        return folder, process.returncode, output

    def kill(process, folder):
        with pytest.raises(jepaflow.InputError, match="still running"):
            jepaflow.run(resume=folder.id)
        process.kill()

    def leave_no_room(process, folder):
        for worker in psutil.Process(process.pid).children(recursive=True):
            worker.rlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    folder, _, _ = broken([str(tmp_path / "config.yaml")], 2, kill)
    assert command("runs")[1]["runs"][0]["status"] == "interrupted"

    last = max(folder.journal.glob("round-*"))
    last.write_bytes(last.read_bytes()[:100])
    exit_code, output = command("run", "--resume", "last")
    assert exit_code == 3 and f"Restore {last} from a backup, or delete it and resume" in output["error"]
    last.unlink()

    for after, number in ((4, signal.SIGINT), (6, signal.SIGTERM)):
        _, exit_code, output = broken(
            ["--resume", "last"], after, lambda process, _, it=number: process.send_signal(it)
        )
        assert (exit_code, json.loads(output)["status"]) == (1, "failed") and "--resume" in output
        assert mlflow_client().get_run(folder.id).info.status == "KILLED"

    _, exit_code, output = broken(["--resume", folder.id], 8, leave_no_room)
    assert (exit_code, mlflow_client().get_run(folder.id).info.status) == (1, "FAILED")
    assert "--resume" in json.loads(output)["reason"]
    assert "failed" in folder.report.read_text()

    resumed = jepaflow.run(resume=folder.id)
    assert (resumed.run_id, resumed.weights_hash) == (folder.id, unbroken.weights_hash)
    for name in ("train/loss", "train/ema_rate", "holdout/loss"):
        ours, theirs = (
            sorted((point.step, point.value) for point in mlflow_client().get_metric_history(run_id, name))
            for run_id in (folder.id, unbroken.run_id)
        )
        assert ours == theirs != []
    assert command("audit", folder.id)[0] == 0


def test_sites_that_crash_and_hang_are_retried_and_rejoin(workspace, small):
    faults = [
        {"fault": "crash", "site": 0, "from_round": 2, "to_round": 3},
        {"fault": "hang", "site": 1, "from_round": 2, "to_round": 2},
    ]
    summary = jepaflow.run(small("flaky", federation={"sites": 4, "deadline": 5}, inject=faults))
    rejections = [(each["site"], each["round"], each["reason"]) for each in summary.rejections]
    assert rejections == [
        ("site-0", 2, "crash"),
        ("site-1", 2, "hang"),
        ("site-0", 3, "crash"),
        ("site-0", 4, "resting"),
    ]
    assert read_journal(workspace.find_run(summary.run_id))[2].by_site[0].reply.attempt == 2
    assert summary.passed
    assert {"crash", "hang"} <= {finding["cause"] for finding in summary.faults}
    assert Path(summary.report).read_text().count('class="rejected"') == 3


def test_without_a_quorum_the_last_good_model_is_kept(workspace, small):
    summary = jepaflow.run(small("alone", inject=[{"fault": "crash", "from_round": 3}]))
    history = read_journal(workspace.find_run(summary.run_id))
    assert (summary.status, history[-1].round, history[-1].verdict.reason) == ("aborted", 3, "no_quorum")
    assert summary.weights_hash == history[2].weights_hash != history[1].weights_hash


def test_when_every_site_diverges_the_cause_is_the_learning_rate_and_its_fix_works(workspace, small):
    summary = jepaflow.run(small("diverging", train={"lr": 1000}))
    finding = summary.faults[0]
    assert (summary.status, finding["cause"]) == ("aborted", "lr_too_high")
    assert jepaflow.run(summary.run_id, set=finding["fix"]["set"]).status == "promoted"


def test_weights_lost_beyond_parity_abort_a_resume_with_exit_3(workspace, small, command):
    stopped = jepaflow.run(small("rotten", inject=[{"fault": "crash", "from_round": 2}], federation={"retries": 0}))
    folder = workspace.find_run(stopped.run_id)
    lost = Store(str(folder.store)).shard_paths(read_journal(folder)[-1].result)[:2]
    for path in lost:
        Path(path).unlink()
    exit_code, summary = command("run", "--resume", folder.id)
    assert (exit_code, summary["status"]) == (3, "aborted")
    assert all(Path(path).name in summary["reason"] for path in lost)
