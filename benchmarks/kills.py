"""`kill -9` the coordinator at a random moment, resume, and compare with an unbroken run.

python benchmarks/kills.py [KILLS]
"""

import os
import random
import subprocess
import sys
import time

import numpy as np
import psutil
from commands import JEPAFLOW, empty_workspace, settings

import jepaflow
from jepaflow.configs.support.workspace import RunFolder, Workspace, turn_telemetry_off
from jepaflow.flows.runtime.servers.prefect_server import prefect_server
from jepaflow.tasks.run.journal import read_journal
from jepaflow.tasks.tracking.client import mlflow_client

ROUNDS = 8
# Small, but with state at every level: Adam and error feedback at the sites, momentum at the server, a pruned store.
SETTINGS = (
    *("model.width=32", "model.projector=[64, 16]", "train.steps=320", "train.lr=8e-3", "train.threads=1"),
    *("federation.sites=2", f"federation.rounds={ROUNDS}", "federation.server_optimizer=nesterov"),
    *("federation.compression=int8", "sharding.keep_rounds=1", "data.labels=none", "federation.partition=iid"),
)


def start(workspace: Workspace, name: str) -> tuple[psutil.Popen, RunFolder]:
    """Returns once the run exists: before that there is nothing to resume, and the command is simply run again."""
    before = workspace.runs()
    command = [*JEPAFLOW, "run", *settings(*SETTINGS, f"name={name}")]
    process = psutil.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=os.environ | {"RUN": name}
    )
    while workspace.runs() == before:
        if process.poll() is not None:
            raise SystemExit(f"{' '.join(command)} ended without a run")
        time.sleep(0.05)
    return process, workspace.runs()[0]


def wait_for_records(folder: RunFolder, count: int) -> None:
    while len(list(folder.journal.glob("round-*"))) < count and not folder.summary.exists():
        time.sleep(0.005)


def curve(run_id: str) -> list[tuple[int, float]]:
    return sorted((point.step, point.value) for point in mlflow_client().get_metric_history(run_id, "train/loss"))


def left_behind(name: str) -> int:
    marked = (each.info for each in psutil.process_iter(["environ", "status"]))
    return sum((each["environ"] or {}).get("RUN") == name and each["status"] != "zombie" for each in marked)


def main() -> None:
    kills, generator, good = int(sys.argv[1]) if sys.argv[1:] else 20, random.Random(0), 0
    turn_telemetry_off()
    with empty_workspace(), prefect_server(workspace := Workspace.current()):
        process, unbroken = start(workspace, "unbroken")
        process.wait()
        expected = jepaflow.run(resume=unbroken.id)
        marks = [unbroken.start.stat().st_mtime, *(record.time for record in read_journal(unbroken))]
        stages = np.diff([*marks, unbroken.summary.stat().st_mtime])
        for number in range(kills):
            process, folder = start(workspace, name := f"killed-{number}")
            # Every stage gets its turn: sharding, each round, and evaluation with registration. The moment is random.
            wait_for_records(folder, stage := number % len(stages))
            time.sleep(generator.uniform(0, stages[stage]))
            process.kill()
            process.wait()
            rounds = max(0, len(read_journal(folder)) - 1)
            summary = jepaflow.run(resume=folder.id)
            checks = {
                "hash": summary.weights_hash == expected.weights_hash,
                "metrics": curve(folder.id) == curve(unbroken.id),
                "status": summary.status == expected.status,
                "versions": len(mlflow_client().search_model_versions(f"name = '{name}'")) == summary.passed,
                "processes": not left_behind(name),
            }
            good += all(checks.values())
            print(f"kill {number + 1}, with {rounds} of {ROUNDS} rounds done: {summary.status}, {checks}", flush=True)
    print(f"{good} of {kills} ended as the unbroken run did.")


if __name__ == "__main__":
    main()
