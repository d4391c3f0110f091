"""The built-in optimizers on workloads with real data, each with the same tuning budget.

Each optimizer tries four learning rates on seed 0. The one with the best validation score is then trained with fresh
seeds, and only those are reported. It is all `jepaflow sweep`, so it resumes, and `jepaflow up` shows every trial.

    python benchmarks/optimizers.py [WORKLOAD]...
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from jepaflow.configs.loading import load_config, load_workload
from jepaflow.configs.schema import Config
from jepaflow.flows.runtime.executors.registry import executor_for
from jepaflow.flows.runtime.session import outcome, prefect_session
from jepaflow.tasks.experiments.sweep.summary import SweepSummary

BIDMC = Path(__file__).parents[1] / "docs" / "examples" / "bidmc.yaml"
WORKLOADS = ("lejepa", "cross_lejepa", "mnist")
SEEDS = 3
MULTIPLES = (1, 3, 9, 27)
# The lowest rate, and other settings. Nesterov's decay is an L2 penalty, on another scale than the workloads' own.
OPTIMIZERS: dict[str, tuple[float, dict[str, float]]] = {
    "adamw": (1e-3, {}),
    "nadamw": (1e-3, {}),
    "muon": (1e-3, {}),
    "schedule_free_adamw": (3e-3, {}),
    "nesterov": (0.03, {"train.weight_decay": 5e-4}),
}


def workload(name: str) -> Config:
    config = load_workload(name, {"tracking.experiment": "leaderboard", "train.device": "cpu"})
    if config.data.kind == "signal":
        data = load_config(BIDMC).data.model_dump(mode="json", include={"source", "labels", "group"})
        return load_config(config, {"data": data})
    return config


def swept(config: Config, points: list[dict[str, Any]], seeds: int) -> SweepSummary:
    from jepaflow.flows.sweep import sweep

    with tempfile.NamedTemporaryFile("w", suffix=".json") as space:
        print(json.dumps(points), file=space, flush=True)
        return outcome(sweep(config, search_space=space.name, seeds=seeds, return_state=True))


def leaderboard(name: str) -> None:
    config = workload(name)
    points = [
        {
            "train.optimizer": optimizer,
            "train.lr": round(rate * multiple, 6),
            "train.weight_decay": config.train.weight_decay,
        }
        | settings
        for optimizer, (rate, settings) in OPTIMIZERS.items()
        for multiple in MULTIPLES
    ]
    tuning = swept(load_config(config, {"workload.evaluations": 1, "tracking.run_name": f"{name} tuning"}), points, 1)
    best = {each.settings["train.optimizer"]: each.settings for each in reversed(tuning.standings)}
    final = swept(
        load_config(config, {"seed": 1, "tracking.run_name": name}), [best[each] for each in OPTIMIZERS], SEEDS
    )

    print(f"\n{name}: {config.train.steps} steps; {final.score}, target {final.target:g}. Curves: {final.curves}")
    for optimizer in OPTIMIZERS:
        tried = sorted(
            (each for each in tuning.standings if optimizer in each.settings.values()), key=lambda e: e.point
        )
        print(
            optimizer, *(f"{each.settings['train.lr']:g}: {each.validation or 'diverged'}" for each in tried), sep="  "
        )
    print("\n| optimizer | rate | validation | test | reached | steps to target | CPU-s to target | CPU-s in all |")
    print("|---" * 8 + "|")
    for each in final.standings:
        cells = (
            *(f"`{each.settings['train.optimizer']}`", each.settings["train.lr"], each.validation, each.test),
            *(f"{each.reached}/{SEEDS}", f"{each.steps_to_target:.0f}", f"{each.cpu_seconds_to_target:.1f}"),
            f"{each.cpu_seconds:.1f}" if each.cpu_seconds else "",
        )
        print("|", " | ".join(map(str, cells)).replace("inf", "∞"), "|", flush=True)


if __name__ == "__main__":
    with executor_for(Config()), prefect_session():
        for each in sys.argv[1:] or WORKLOADS:
            leaderboard(each)
