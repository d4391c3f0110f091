import contextlib
import os
import sys
import time
from pathlib import Path

import psutil
import pytest

from jepaflow.configs.support.process import Child, python_command

JOBS = """
import os, subprocess, sys, time
from jepaflow.configs.support.process import Child, python_command

def stuck(parent, *arguments):
    parent.send({"pid": os.getpid(), "arguments": arguments, "stdin": sys.stdin.read()})
    time.sleep(600)

def with_a_child(parent):
    parent.send({"pid": subprocess.Popen(["sleep", "600"]).pid})
    time.sleep(600)

def with_a_stuck_child(parent):
    child = Child(python_command("jobs:stuck"), own_group=False)
    parent.send(child.channel.recv())
    time.sleep(600)

def tidy(parent):
    parent.poll(None)
    time.sleep(0.1)
    sys.exit(7)
"""


@pytest.fixture(autouse=True)
def jobs(tmp_path, monkeypatch):
    (tmp_path / "jobs.py").write_text(JOBS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def wait_until_ended(pid):
    give_up = time.monotonic() + 60
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < give_up
            time.sleep(0.01)


def test_a_child_gets_its_arguments_as_text_and_an_empty_stdin():
    with contextlib.closing(Child(python_command("jobs:stuck", 1, Path("a b")))) as child:
        assert child.channel.recv() == {"pid": child.process.pid, "arguments": ["1", "a b"], "stdin": ""}
    assert not child.is_alive()


def test_closing_a_child_kills_what_it_started():
    with contextlib.closing(Child(python_command("jobs:with_a_child"))) as child:
        pid = child.channel.recv()["pid"]
    wait_until_ended(pid)


def test_a_child_with_a_grace_period_sees_its_channel_close_and_ends_by_itself():
    child = Child(python_command("jobs:tidy"), grace=60)
    child.close()
    assert child.process.returncode == 7


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a parent's death")
def test_a_stuck_child_in_its_parents_group_ends_when_only_the_parent_is_killed():
    with contextlib.closing(Child(python_command("jobs:with_a_stuck_child"))) as parent:
        pid = parent.channel.recv()["pid"]
        parent.process.kill()
        wait_until_ended(pid)
