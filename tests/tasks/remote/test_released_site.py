"""A site that still runs release 0.1.0, beside today's sites and coordinator."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

RELEASE = "471f903"


@pytest.fixture
def released(tmp_path):
    """The environment of a process that imports that release."""
    pytest.importorskip("pyeclib")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=Path(__file__).parents[3], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy does not have the commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(tmp_path, filter="data")
    for package in ("configs", "flows", "models", "tasks"):
        (tmp_path / package).rename(tmp_path / "jepaflow" / package)
    return os.environ | {"PYTHONPATH": str(tmp_path), "JEPAFLOW_WORKSPACE": str(tmp_path / "workspace")}


@pytest.mark.slow
def test_it_trains_and_is_scored_and_only_the_others_are_sent_a_model(three, released):
    with three.site_process("south", env=released), three.serving("north"), three.serving("east"):
        summary = three.run({"name": "mixed"})
    assert summary.status == "promoted", summary.reason
    assert [site["rounds_accepted"] for site in summary.sites] == [4, 4, 4]
    assert [bool(site["uses"]) for site in summary.sites] == [True, False, True]
