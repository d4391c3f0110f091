"""Our aggregators against ByzFL's, an independent implementation, on random updates with planted outliers.

ByzFL is no dependency of ours, and would bring torchvision. Put it in a folder of its own:

    pip install --no-deps --target build/byzfl byzfl==0.0.11
    python benchmarks/aggregators_against_byzfl.py build/byzfl

Its Multi-Krum scores an update by n − f − 1 neighbours, where the paper and we use n − f − 2. So its rule for f + 1
must give the mean of our n − f − 1 best; how often the two rules agree for the same f is reported beside that.
"""

import argparse
import importlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from jepaflow.configs.federation import FederationConfig
from jepaflow.tasks.federation.aggregators.mixing import mixed
from jepaflow.tasks.federation.aggregators.multi_krum import best_first
from jepaflow.tasks.federation.aggregators.registry import aggregate
from jepaflow.tasks.federation.aggregators.updates import Updates, stacked

TOLERANCE = 1e-9  # everything is float64, so only the order of the sums differs
SAME_F = "multi_krum, ByzFL's variant"


def load_byzfl(folder: Path) -> ModuleType:
    """Its aggregators alone: the package's own __init__ imports torchvision."""
    package = ModuleType("byzfl")
    package.__path__ = [str(folder / "byzfl")]
    sys.modules["byzfl"] = package
    return importlib.import_module("byzfl.aggregators")


def as_updates(vectors: np.ndarray, counts: np.ndarray) -> Updates:
    rows = torch.from_numpy(vectors)
    return [({"a": row[:60].reshape(6, 10), "b": row[60:]}, int(n)) for row, n in zip(rows, counts, strict=True)]


def compare(byzfl: ModuleType, random: np.random.Generator) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """(rule, ours, theirs) for one random federation."""
    sites = int(random.integers(5, 21))
    bad = int(random.integers(1, (sites - 3) // 2 + 1))
    vectors = random.normal(size=(sites, 100)) * random.uniform(0.5, 2, size=(sites, 1))
    vectors[random.choice(sites, bad, replace=False)] += random.normal(size=100) * random.choice([0, 1, 30])
    counts = random.integers(1, 9, size=sites)
    updates = as_updates(vectors, counts)

    def ours(config: FederationConfig) -> np.ndarray:
        return np.concatenate([tensor.numpy().ravel() for tensor in aggregate(updates, config).values()])

    yield "fedavg", ours(FederationConfig()), byzfl.Average()(np.repeat(vectors, counts, axis=0))
    for mixing in (False, True):
        suffix, theirs = (" with mixing", byzfl.NNM(bad)(vectors)) if mixing else ("", vectors)
        median, trimmed, krum = (
            FederationConfig(aggregator=rule, tolerate=bad, mixing=mixing)
            for rule in ("median", "trimmed_mean", "multi_krum")
        )
        yield f"median{suffix}", ours(median), byzfl.Median()(theirs)
        yield f"trimmed_mean{suffix}", ours(trimmed), byzfl.TrMean(bad)(theirs)
        best = best_first(mixed(stacked(updates, krum, ()), krum), bad)
        yield (
            f"multi_krum{suffix}",
            ours(krum),
            (byzfl.MultiKrum(bad + 1)(theirs) * (sites - bad - 1) + theirs[best[sites - bad - 1]]) / (sites - bad),
        )
        yield f"{SAME_F}{suffix}", ours(krum), byzfl.MultiKrum(bad)(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("byzfl", type=Path, help="the folder that ByzFL was installed into")
    parser.add_argument("--cases", type=int, default=500)
    options = parser.parse_args()
    byzfl, random = load_byzfl(options.byzfl), np.random.default_rng(0)
    gaps = defaultdict(list)
    for _ in range(options.cases):
        for rule, ours, theirs in compare(byzfl, random):
            gaps[rule].append(np.abs(ours - theirs).max())
    for rule, found in gaps.items():
        agreed = sum(gap < TOLERANCE for gap in found)
        print(f"{rule:42} {agreed}/{len(found)} agree, largest difference {max(found):.1e}")
    if not all(gap < TOLERANCE for rule, found in gaps.items() if SAME_F not in rule for gap in found):
        sys.exit("The implementations disagree.")


if __name__ == "__main__":
    main()
