"""Running `jepaflow` as a user does, and measuring the whole command."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

JEPAFLOW = [sys.executable, "-P", "-m", "jepaflow"]


@dataclass(frozen=True)
class Measured:
    """Memory is the peak proportional set size, sampled each second: of all processes, and of the coordinator."""

    summary: dict[str, Any]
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
    began, total, coordinator = time.monotonic(), 0, 0
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        process = psutil.Popen([*JEPAFLOW, *arguments, "--json"], stdout=output, stderr=log)
        while True:
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(1)
                break
            with contextlib.suppress(psutil.Error):
                sizes = [each.memory_full_info().pss for each in (process, *process.children(recursive=True))]
                total, coordinator = max(total, sum(sizes)), max(coordinator, sizes[0])
        seconds = time.monotonic() - began
        output.seek(0)
        summary = json.load(output)
        if summary.get("status", "failed") == "failed":
            log.seek(0)
            raise subprocess.SubprocessError(f"{log.read().decode()}\n{summary.get('reason')}")
    return Measured(summary, seconds, total / 1e9, coordinator / 1e9)
