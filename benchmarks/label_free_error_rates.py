"""How often the comparison without labels errs, on real encoders whose accuracy is known from the withheld labels.

    python benchmarks/label_free_error_rates.py ../shared/data/eurosat/images

The encoders are trained once (about 10 CPU-minutes), and kept in the workspace's `benchmarks` folder.
"""

import functools
import itertools
import math
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from harness import train_in_process
from PIL import Image
from safetensors.torch import load_file, save_file
from signals import EXAMPLES
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import scale

from jepaflow.configs.loading import load_config
from jepaflow.configs.schema import Config
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.embedder import Embedder
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.agreement import Agreement, agreement_sums, embed_versions
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.verification.checks import gain_check
from jepaflow.tasks.verification.gate import structure_check

COMPARISONS = 200
MAX_POOL, MAX_DRAWN = 2000, 300
LABELS_PER_CLASS, LABEL_DRAWS = 5, 40
# By how many points of true accuracy the challenger is ahead.
CELLS = {"2+ worse": (-100, -2), "0 to 2 worse": (-2, 0), "2 to 5 better": (2, 5), "5+ better": (5, 100)}
TURNS = ["views.flip=true", "views.turns=true"]
STILL = ["views={crop: [0.95, 1.0], rotate: 0, shift: 0, gamma: 0, brightness: 0}"]

# Each encoder's changes to its preset; None is the untrained one.
Family = Mapping[str, list[str] | None]


def steps(count: int, rounds: int = 5) -> list[str]:
    return [f"train.steps={count}", f"federation.rounds={rounds}"]


# What the families vary. It is fixed here, so that tuning a preset does not move the rates.
DIGITS_BASE = {
    "views.rotate": 20,
    "model.projector": [256, 16],
    "train": {"steps": 2400, "optimizer": "adamw", "lr": 4e-3, "momentum": None, "weight_decay": 0.05},
    "federation.rounds": 20,
}
FASHION_BASE = {"model.width": 96, "train": {"lr": 1.2e-2, "momentum": 0.9, "weight_decay": 0.05}}
DIGITS: Family = {
    "untrained": None,
    "160": steps(160),
    "300-mean": [*steps(300), "model.pooling=mean"],
    "600": steps(600),
    "600-seed": [*steps(600), "seed=1"],
    "600-turns": [*steps(600), *TURNS],
    "600-weak": [*steps(600), *STILL],
    "600-crop": [*steps(600), "views.crop=[0.15, 0.6]"],
    "preset": [],
}
FASHION: Family = {
    "untrained": None,
    "192": steps(192, 6),
    "192-turns": [*steps(192, 6), *TURNS],
    "192-mean": [*steps(192, 6), "model.pooling=mean"],
    "preset": [],
}
EUROSAT: Family = {
    "untrained": None,
    "60": steps(60, 3),
    "250-colour": [*steps(250), "views={colour: 0.8, brightness: 0.8, gamma: 1}"],
    "400": steps(400),
}

WRIST: Family = {
    "untrained": None,
    "30": steps(30, 1),
    "200": steps(200, 2),
    "200-seed": [*steps(200, 2), "seed=1"],
    "200-still": [*steps(200, 2), "views={nearby: 0, motion: 0, stretch: 0}"],
    "500": steps(500),
}
HEART_RATE_BANDS = 5


def folder() -> Path:
    return Workspace.current().path / "benchmarks" / "label_free"


def encoder(name: str, base: Config, changes: list[str] | None, data: PreparedData) -> Embedder:
    config, path = load_config(base, [*(changes or ()), "train.threads=1"]), folder() / f"{name}.safetensors"
    objective = build_objective(config, data.spec)
    if changes is not None:
        if not path.exists():
            trained = train_in_process(config)
            save_file(trained.objective.weights(), path)
            shutil.rmtree(trained.folder.path)
        objective.load_state_dict(load_file(path))
    return objective.eval().embedder()


def few_shot_accuracy(embeddings: np.ndarray, labels: np.ndarray) -> float:
    features, generator, scores = scale(embeddings.astype(float)), np.random.default_rng(0), []
    for _ in range(LABEL_DRAWS):
        by_class = (generator.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels))
        fitted = np.isin(np.arange(len(labels)), [rows[:LABELS_PER_CLASS] for rows in by_class])
        probe = RidgeClassifier(0.3 * features.shape[1]).fit(features[fitted], labels[fitted])
        scores.append(probe.score(features[~fitted], labels[~fitted]))
    return 100 * float(np.mean(scores))


def resampled(embedder: Embedder, pool: Pool, data: PreparedData) -> Callable[[int], Agreement]:
    """The agreement that a site would report on each numbered draw of a hold-out from the pool."""
    versions, groups = embed_versions(embedder, pool, data.spec.rate), groups_of(pool)

    @functools.cache
    def on_draw(number: int) -> Agreement:
        draw = np.random.default_rng(number)
        half = np.array_split(draw.permutation(np.unique(groups)), 2)[1]
        rows = draw.permutation(np.flatnonzero(np.isin(groups, half)))[:MAX_DRAWN]
        agreement = Agreement.merged([agreement_sums(versions[:, rows], groups[rows], data.sites[0])])
        assert agreement
        return agreement

    return on_draw


def groups_of(pool: Pool) -> np.ndarray:
    return pool.column(lambda samples: samples.groups)


def drawn_from(pool: Pool) -> int:
    return min(MAX_DRAWN, len(pool) // 2)


def held_out(config: Config) -> tuple[PreparedData, Pool]:
    data = prepare_data(config, Workspace.current().cache)
    return data, Pool.of([Samples(site.holdout) for site in data.sites], MAX_POOL)


def coverage(ours: Callable[[int], Agreement], theirs: Callable[[int], Agreement], pool: Pool) -> float:
    """Of the mean gain over all draws. Draws from one pool overlap, so their errors are scaled up to fresh ones'."""
    gains = [ours(number).overall_gain(theirs(number)) for number in range(COMPARISONS)]
    truth = np.mean([gain.gain for gain in gains])
    overlap = math.sqrt(1 - gains[0].groups / len(np.unique(groups_of(pool))))
    return float(np.mean([abs(gain.gain - truth) / overlap <= gain.interval[1] - gain.gain for gain in gains]))


def study(title: str, base: Config, family: Family) -> None:
    data, pool = held_out(base)
    labels = pool.column(lambda samples: samples.labels(data.targets[0].name))
    if not data.targets[0].classes:
        labels = np.digitize(labels, np.nanquantile(labels, np.linspace(0, 1, HEART_RATE_BANDS + 1)[1:-1]))
    encoders = {name: encoder(f"{title}_{name}", base, changes, data) for name, changes in family.items()}
    truth = {name: few_shot_accuracy(pool.embed(each), labels) for name, each in encoders.items()}
    measured = {name: resampled(each, pool, data) for name, each in encoders.items()}
    ranked, kind = sorted(truth, key=truth.__getitem__), data.spec.kind
    print(f"{title}, {drawn_from(pool)} of {len(pool)}:", ", ".join(f"{name} {truth[name]:.1f}" for name in ranked))
    covered = [coverage(measured[ours], measured[theirs], pool) for ours, theirs in itertools.pairwise(ranked)]
    print(f"  the interval covers: {np.mean(covered):.1%}, and {min(covered):.1%} for the worst pair")
    for cell, (low, high) in CELLS.items():
        pairs = [(a, b) for a, b in itertools.permutations(ranked, 2) if low < truth[a] - truth[b] <= high]
        draws = range(min(COMPARISONS, math.ceil(4 * COMPARISONS / max(1, len(pairs)))))
        wins = {
            (a, b): np.mean(
                [gain_check(measured[a](n).gain_over(measured[b](n), kind)).result == "pass" for n in draws]
            )
            for a, b in pairs
        }
        if wins:
            (a, b), most = max(wins.items(), key=lambda item: item[1])
            rate, count = np.mean(list(wins.values())), len(pairs) * len(draws)
            print(f"  {cell}: wins {rate:.1%} of {count}; most often {a} over {b}, {most:.1%}", flush=True)


def noise() -> None:
    images, generator = folder() / "noise", np.random.default_rng(0)
    images.mkdir(exist_ok=True)
    for number in range(1500):
        Image.fromarray(generator.integers(0, 256, (16, 16), dtype=np.uint8)).save(images / f"{number}.png")
    base = load_config("digits", DIGITS_BASE | {"data.source": images})
    data, pool = held_out(base)
    measured = resampled(encoder("noise_300", base, steps(300), data), pool, data)
    passes = [structure_check(measured(number)).result == "pass" for number in range(COMPARISONS)]
    print(f"noise, {drawn_from(pool)} of {len(pool)}: passes `structure` in {np.mean(passes):.1%} of {COMPARISONS}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder().mkdir(parents=True, exist_ok=True)
    study("digits", load_config("digits", DIGITS_BASE), DIGITS)
    study("fashion", load_config("fashion-mnist", FASHION_BASE), FASHION)
    study("eurosat", load_config("images", [f"data.source={sys.argv[1]}", "data.holdout=0.25"]), EUROSAT)
    study("wrist", load_config(EXAMPLES / "wrist-ppg.yaml", ["data.holdout=0.5"]), WRIST)
    noise()
