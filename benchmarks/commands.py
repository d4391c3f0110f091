"""Running `jepaflow` as a user does, and measuring the whole command."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from jepaflow.cli.result import FAILED_CHECKS

JEPAFLOW = [sys.executable, "-P", "-m", "jepaflow"]
FOUR_LAYERS = str(Path(__file__).with_name("four-layers.yaml"))


@dataclass(frozen=True)
class Measured:
    """Memory is the peak proportional set size, sampled each second: of all processes, and of the coordinator."""

    summary: dict[str, Any]
    began: float
    seconds: float
    gigabytes: float
    coordinator_gigabytes: float


@contextlib.contextmanager
def empty_workspace() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JEPAFLOW_WORKSPACE"] = folder
        yield


def settings(*pairs: str) -> list[str]:
    return [part for pair in pairs for part in ("--set", pair)]


def measure(arguments: Sequence[str]) -> Measured:
    """A jepaflow command."""
    measured = measure_command([*JEPAFLOW, *arguments, "--json"])
    if measured.summary.get("status", "failed") == "failed":
        raise subprocess.SubprocessError(measured.summary)
    return measured


def measure_command(command: Sequence[str], environment: Mapping[str, str] | None = None) -> Measured:
    """Any command that prints one JSON object, or nothing."""
    began, total, coordinator = time.time(), 0, 0
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        process = psutil.Popen(command, stdout=output, stderr=log, env={**os.environ, **(environment or {})})
        while True:
            with contextlib.suppress(psutil.TimeoutExpired):
                code = process.wait(1)
                break
            with contextlib.suppress(psutil.Error):
                sizes = [each.memory_full_info().pss for each in (process, *process.children(recursive=True))]
                total, coordinator = max(total, sum(sizes)), max(coordinator, sizes[0])
        seconds = time.time() - began
        if code not in (0, FAILED_CHECKS):
            log.seek(0)
            raise subprocess.SubprocessError(log.read().decode())
        output.seek(0)
        return Measured(json.loads(output.read() or "{}"), began, seconds, total / 1e9, coordinator / 1e9)
