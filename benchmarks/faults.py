"""How often the fault report is right, and what recording costs.

python benchmarks/faults.py drill --runs 204 --seed 2
python benchmarks/faults.py overhead
"""

import argparse
import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.experiments.drill.cases import HEALTHY, WORKLOADS, Pair
from jepaflow.tasks.experiments.drill.plan import plan
from jepaflow.tasks.experiments.drill.score import cured, score
from jepaflow.tasks.experiments.drill.training import run_pair
from jepaflow.tasks.faults.watch import watch
from jepaflow.tasks.training.batches import SampleOrder
from jepaflow.tasks.training.device import autocast
from jepaflow.tasks.training.loop import Training, train
from jepaflow.tasks.training.optimizers.base import build_optimizer
from jepaflow.tasks.training.recorded import train_recorded
from jepaflow.tasks.training.schedule import learning_rate

TIMED_STEPS = 600


def drill(runs: int, seed: int, workloads: list[str], out: Path | None) -> None:
    """The drill's own trials and score, without Prefect and MLflow."""
    by_workload: dict[str, list[Pair]] = defaultdict(list)
    for healthy, faulty in plan(runs, seed, ["digits", "fashion-mnist"], workloads):
        pair = run_pair(healthy, faulty)
        by_workload[faulty.workload].append(pair)
        if out:
            with out.open("a") as file:
                print(pair.model_dump_json(), file=file)
        if pair.faulty.verdict != faulty.truth:
            print(f"taken for {pair.faulty.verdict}: {faulty}", flush=True)
        if pair.healthy.verdict != HEALTHY:
            print(f"false alarm, {pair.healthy.verdict}: {healthy}", flush=True)
        if pair.mended and not cured(pair):
            accuracy = f"accuracy {pair.mended.accuracy:.2f} for {pair.healthy.accuracy:.2f}"
            print(f"not cured ({pair.mended.verdict}, {accuracy}): {pair.mended.case}", flush=True)
    everything = score([pair for pairs in by_workload.values() for pair in pairs])
    for fault, tally in everything.by_fault.items():
        print(f"{fault:28} {tally}")
    for name, result in [*((name, score(pairs)) for name, pairs in by_workload.items()), ("all", everything)]:
        print(f"{name:28} {result.faulty} false_alarms={result.false_alarms}")


def overhead(repeats: int, length: int) -> None:
    """One site of the default preset, round by round. Each round is trained in each way in turn, in CPU time."""
    config = load_config("digits")
    data = prepare_data(config, Workspace.current().cache)
    samples, holdout = Samples(data.sites[0].train), Samples(data.sites[0].holdout)
    total, order = length * max(1, TIMED_STEPS // length), SampleOrder(len(samples), config.train.batch_size, 0)

    def fresh() -> Training:
        objective = build_objective(config, data.spec)
        return Training(
            objective,
            build_optimizer(objective, config.train),
            lambda step: samples.batch(order.rows(step)),
            functools.partial(learning_rate, config.train, total_steps=total),
            total,
            torch.Generator().manual_seed(0),
            autocast("float32", torch.device("cpu")),
        )

    def bare(training: Training, steps: range) -> None:
        for _ in train(training, steps):
            pass

    def recorded(training: Training, steps: range) -> None:
        train_recorded(training, steps, config, (), samples, holdout)

    def watched(training: Training, steps: range) -> None:
        with watch(training.objective, training.optimizer.inner) as watching:
            for step in train(training, steps):
                watching.step(step.outcome.loss)

    ways: dict[str, Callable[[Training, range], None]] = {"bare": bare, "recorded": recorded, "watched": watched}
    seconds: dict[tuple[str, int], list[float]] = defaultdict(list)
    bare(fresh(), range(length))
    for repeat in range(repeats):
        trainings = {name: fresh() for name in ways}
        for first in range(0, total, length):
            turn = (repeat + first // length) % len(ways)
            for name in [*ways][turn:] + [*ways][:turn]:
                began = time.process_time()
                ways[name](trainings[name], range(first, first + length))
                seconds[name, first].append(time.process_time() - began)
    step = {name: sum(statistics.median(seconds[name, at]) for at in range(0, total, length)) / total for name in ways}
    for name, cost in step.items():
        print(f"{name:9}{1000 * cost:.2f} ms a step, {cost / step['bare'] - 1:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["drill", "overhead"])
    parser.add_argument("--runs", type=int, default=204)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--out", type=Path, help="Append each pair of runs to this file, as a line of JSON.")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--length", type=int, default=30, help="Steps in a round; each round has a new `watch`.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.study == "drill":
        drill(options.runs, options.seed, options.workloads, options.out)
    else:
        overhead(options.repeats, options.length)


if __name__ == "__main__":
    main()
