"""Accuracy against wall time at four sites that share no class: the `fashion-mnist` preset, and lightly + Flower.

Each side is one whole command. Its rounds' weights are probed afterwards, off the clock.
"""

import tempfile
from pathlib import Path

from commands import empty_workspace, measure, settings

from bench.peer_venv import run_peer
from bench.stored_run import after_round, untrained
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.run.journal import read_journal

SEEDS = (0, 1, 2)
# The peer's rounds that are probed, by the layer that is read. Its third is its best.
PEER_ROUNDS = {4: (25,), 3: (2, 4, 6, 8, 10, 13, 25)}
OUR_ROUNDS = (2, 3, 4, 5, 6)


def peer(seed: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        command = run_peer("federated.py", folder, seed)
        wanted = [f"{number}:{depth}" for depth, numbers in PEER_ROUNDS.items() for number in numbers]
        scores = run_peer("score.py", folder, *wanted).summary

        def point(number: int, depth: int) -> list[float]:
            return [Path(folder, f"{number}.npz").stat().st_mtime - command.began, *scores[f"{number}:{depth}"]]

        last, third = ([point(number, depth) for number in PEER_ROUNDS[depth]] for depth in (4, 3))
    return {"seconds": command.seconds, "gigabytes": command.gigabytes, "curve": last, "third_layer": third}


def ours(seed: int) -> dict:
    with empty_workspace():
        command = measure(["run", "fashion-mnist", *settings(f"seed={seed}", "sharding.keep_rounds=all")])
        folder = Workspace.current().find_run("last")
        journal = read_journal(folder)
        return {
            "status": command.summary["status"],
            "seconds": command.seconds,
            "gigabytes": command.gigabytes,
            "untrained": untrained(folder),
            "curve": [[journal[number].time - command.began, *after_round(folder, number)] for number in OUR_ROUNDS],
        }


def race_peer() -> dict:
    return {"runs": [peer(seed) for seed in SEEDS]}


def race_ours() -> dict:
    return {"runs": [ours(seed) for seed in SEEDS]}
