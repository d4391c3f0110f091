"""Accuracy against the number of labels, drawn at random or by `suggest`, and how often the reported interval is right.

    python benchmarks/labelling.py SET [PART...]

SET is eurosat or blood-cells, and the PARTs are those of `PARTS`, by default all. The labels are the data
set's own, revealed as they are asked for. `adapt` runs first unless JEPAFLOW_WORKSPACE already has the set's champion.
All but `commands` call the functions of `suggest` and `fit` in this process. `curves` draws docs/labels.png again.
"""

import contextlib
import csv
import json
import os
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from adapt import DataSet, data_set, embedded
from commands import JEPAFLOW, empty_workspace, measure_command, settings
from gate_error_rates import protocol_of
from matplotlib.figure import Figure
from sklearn.metrics import balanced_accuracy_score

from jepaflow.configs.adapt import CHOICES
from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.labels.suggested import Reason
from jepaflow.tasks.evaluation.cross_validation import cross_validate
from jepaflow.tasks.evaluation.head_validation import as_labelled
from jepaflow.tasks.evaluation.label_sources import InMemory
from jepaflow.tasks.evaluation.self_training import MAX_UNLABELLED, Clusters
from jepaflow.tasks.labelling.choosing import choose, doubted_labels, placed
from jepaflow.tasks.registry.versions import load_model

RESULTS = Path(__file__).parent / "bench" / "results" / "labelling.json"
PLOT = Path(__file__).parents[1] / "docs" / "labels.png"
LABELS_A_CLASS, SEEDS, HOLDOUT = 5, 5, 0.1
# The fewest labels are also fitted for more seeds, which count only for the interval.
INTERVAL_SEEDS = 10
MORE_LABELS, MOST_LABELS = (100, 200, 400), (800, 1600, 3000)
FROZEN, RANDOM, ONE_BATCH, TWO_BATCHES = "frozen, random", "adapted, random", "one batch", "two batches"
BATCHES = {FROZEN: 0, RANDOM: 0, ONE_BATCH: 1, TWO_BATCHES: 2}


@dataclass(frozen=True)
class Embeddings:
    """By feature set. A class is a number."""

    pool: dict[str, np.ndarray]
    known: np.ndarray
    test: dict[str, np.ndarray]
    truth: np.ndarray

    @classmethod
    def of(cls, data: DataSet) -> "Embeddings":
        model, pool, test = load_model(f"models:/{data.name}@champion"), {}, {}
        for name in CHOICES:
            objective = build_objective(load_config(model.card.config, {"adapt.embedding": name}), model.card.spec)
            objective.load_state_dict(model.objective.weights())
            (pool[name], known), (test[name], truth) = (
                embedded(source, objective.eval().embedder(), model.card.spec) for source in (data.pool, data.test)
            )
        classes = np.unique(known)
        pool, test = ({name: x.astype(np.float32) for name, x in side.items()} for side in (pool, test))
        return cls(pool, np.searchsorted(classes, known), test, np.searchsorted(classes, truth))

    @property
    def classes(self) -> int:
        return int(self.known.max()) + 1

    def shuffled(self, seed: int) -> "Embeddings":
        order = np.random.default_rng(seed).permutation(len(self.known))
        return replace(self, pool={name: x[order] for name, x in self.pool.items()}, known=self.known[order])

    def suggested(self, count: int, batches: int) -> dict[int, Reason]:
        if not batches:
            return dict.fromkeys(range(count), Reason.RANDOM)
        points, labels, picked = placed(self.pool["network"]), np.full(len(self.known), np.nan), {}
        for batch in np.array_split(np.arange(count), batches):
            picked |= choose(points, labels, np.isnan(labels), len(batch), has_classes=True)
            labels[list(picked)] = self.known[list(picked)]
        return picked

    def fitted(self, way: str, count: int) -> dict:
        """The test score; and the reported score and interval, as they are and as they would be without the marks."""
        picked = self.suggested(count, BATCHES[way])
        rows, names = np.sort(list(picked)), ["published"] if way == FROZEN else CHOICES
        rest = np.setdiff1d(np.arange(len(self.known)), rows)[:MAX_UNLABELLED]
        held_out = np.arange(count) < HOLDOUT * count * (way != FROZEN)  # the frozen model is fitted on every label
        chosen = np.array([picked[row] != Reason.RANDOM for row in rows])
        protocol = replace(protocol_of(self.known[rows], self.classes, held_out), chosen=chosen)
        samples = InMemory(
            as_labelled([protocol], held_out),
            {name: self.pool[name][rows] for name in names},
            standardise=False,
            unlabelled=lambda: {name: Clusters.of(self.pool[name][rest]) for name in names},
        )
        found = cross_validate(samples, [protocol.target], baseline=way == FROZEN)["label"]
        guesses = found.head.for_classes(protocol.target.classes).predictions(self.test[found.head.features])
        return {
            "way": way,
            "labels": count,
            "test": balanced_accuracy_score(self.truth, guesses),
            "reported": [found.estimate.value, *found.estimate.interval],
            "unmarked": [found.scores.mean, *found.scores.interval()],
        }


def all_fits(embeddings: Embeddings) -> list[dict]:
    fewest, fits = LABELS_A_CLASS * embeddings.classes, []
    for seed in range(INTERVAL_SEEDS):
        plan = [(way, fewest) for way in BATCHES]
        if seed < SEEDS:
            plan += [(way, count) for way in (FROZEN, RANDOM, TWO_BATCHES) for count in MORE_LABELS]
            plan += [(FROZEN, count) for count in MOST_LABELS]
        shuffled = embeddings.shuffled(seed)
        fits += [shuffled.fitted(*each) | {"seed": seed} for each in plan]
    return fits


def mean_scores(fits: list[dict]) -> dict[str, dict[int, float]]:
    scores: dict[str, dict[int, list[float]]] = {}
    for fit in (fit for fit in fits if fit["seed"] < SEEDS):
        scores.setdefault(fit["way"], {}).setdefault(fit["labels"], []).append(100 * fit["test"])
    return {way: {count: round(np.mean(each), 1) for count, each in curve.items()} for way, curve in scores.items()}


def print_fits(fits: list[dict]) -> None:
    scores = mean_scores(fits)
    for way, curve in scores.items():
        print(f"  {way}: " + ", ".join(f"{score} with {count}" for count, score in curve.items()))
    counts, frozen = list(scores[FROZEN]), np.maximum.accumulate(list(scores[FROZEN].values()))
    for way in (RANDOM, TWO_BATCHES):
        ours = scores[way][counts[0]]
        needed = (
            f"{np.exp(np.interp(ours, frozen, np.log(counts))):.0f}" if ours <= frozen[-1] else f"over {counts[-1]}"
        )
        print(f"  to match our {counts[0]} ({way}), the frozen model needs {needed} labels")
    for way, count in dict.fromkeys((fit["way"], fit["labels"]) for fit in fits if fit["way"] != FROZEN):
        some = [fit for fit in fits if (fit["way"], fit["labels"]) == (way, count)]
        tests = np.array([fit["test"] for fit in some])
        for kind in ("reported", "unmarked") if BATCHES[way] else ("reported",):
            value, low, high = np.array([fit[kind] for fit in some]).T
            print(
                f"  {way}, {count}, {kind}: holds the test score in {np.sum((low <= tests) & (tests <= high))} of "
                f"{len(some)}; {100 * np.mean(high - low):.0f} points wide, off by {100 * np.mean(value - tests):+.1f}"
            )


def curves(data: DataSet, embeddings: Embeddings) -> None:
    print_fits(fits := all_fits(embeddings))
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.write_text(json.dumps(saved | {data.name: mean_scores(fits)}, indent=1) + "\n")
    plot()


def wrong_labels(_: DataSet, embeddings: Embeddings) -> None:
    """One random label in ten is changed to another class."""
    for count in (LABELS_A_CLASS * embeddings.classes, 200):
        found = listed = 0
        for seed in range(SEEDS):
            shuffled, wrong = embeddings.shuffled(seed), count // 10
            labels = np.where(np.arange(len(shuffled.known)) < count, shuffled.known, np.nan)
            labels[:wrong] += np.random.default_rng(seed).integers(1, shuffled.classes, wrong)
            doubted = doubted_labels(placed(shuffled.pool["network"]), labels % shuffled.classes)
            found, listed = found + sum(row < wrong for row in doubted), listed + len(doubted)
        print(f"  {count} labels: {found} of the {SEEDS * wrong} changed ones are listed, and {listed - found} others")


def unseen_class(_: DataSet, embeddings: Embeddings) -> None:
    """Each class in turn is cut to 1% of the pool, and has none of the first 50 labels. The encoder saw all of it."""
    shuffled, hits = embeddings.shuffled(0), 0
    for rare in range(shuffled.classes):
        is_rare = shuffled.known == rare
        others = np.flatnonzero(~is_rare)
        rows = np.sort(
            np.r_[others, np.random.default_rng(rare).choice(np.flatnonzero(is_rare), len(others) // 99, False)]
        )
        labels = np.where(np.isin(rows, others[:50]), shuffled.known[rows], np.nan)
        picked = choose(placed(shuffled.pool["network"][rows]), labels, np.isnan(labels), 25, has_classes=True)
        hits += int(is_rare[rows[list(picked)]].any())
    print(f"  a batch of 25 holds {hits} of {shuffled.classes} rare classes; a random one would {1 - 0.99**25:.0%}")


def commands(data: DataSet, _: Embeddings) -> None:
    """Two batches and a fit, as a user would. The pool's folders are the labels."""
    champion, classes = f"models:/{data.name}@champion", sum(path.is_dir() for path in data.pool.iterdir())

    def jepaflow(*arguments: object) -> dict:
        began, summary = time.time(), measure_command([*JEPAFLOW, *map(str, arguments), "--json"]).summary
        print(f"  {arguments[0]}: {time.time() - began:.0f} s")
        return summary

    def rows_of(path: Path) -> list[dict[str, str]]:
        return list(csv.DictReader(path.read_text().splitlines()))

    with tempfile.TemporaryDirectory() as folder:
        table, out = Path(folder, "labels.csv"), Path(folder, "predictions.csv")
        for earlier in ((), ("--labels", table)):
            jepaflow("suggest", champion, data.pool, "--count", LABELS_A_CLASS * classes // 2, "--out", table, *earlier)
            rows = [f"{row['name']},{Path(row['name']).parent},{row['reason']}" for row in rows_of(table)]
            table.write_text("\n".join(["name,label,reason", *rows]))
        summary = jepaflow(
            "fit", champion, "--data", data.pool, *settings(f"data.labels={table}", "registry.promote=false")
        )
        jepaflow("predict", summary["model_uri"], data.test, "--out", out)
        truth, guesses = zip(*((str(Path(row["name"]).parent), row["label"]) for row in rows_of(out)), strict=True)
    print(f"  reported: {summary['heads'][0]}\n  test: {100 * balanced_accuracy_score(truth, guesses):.1f}")


def plot() -> None:
    results = json.loads(RESULTS.read_text())
    lines = {
        TWO_BATCHES: ("adapted, labels from suggest", "#17753b"),
        RANDOM: ("adapted, random labels", "#2b6cb0"),
        FROZEN: ("frozen DINOv2, random labels", "#5f6670"),
    }
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (name, scores) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for way, (label, colour) in lines.items():
            axes.semilogx(
                list(map(int, scores[way])), list(scores[way].values()), "o-", ms=4, color=colour, label=label
            )
        axes.set_xticks(list(map(int, scores[FROZEN])), list(scores[FROZEN]))
        axes.set(title=name, xlabel="labels", ylabel="balanced accuracy on the test set (%)", ylim=(None, 100))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(PLOT, dpi=110)


PARTS = {"curves": curves, "wrong": wrong_labels, "unseen": unseen_class, "commands": commands}

if __name__ == "__main__":
    workspace = contextlib.nullcontext() if "JEPAFLOW_WORKSPACE" in os.environ else empty_workspace()
    with tempfile.TemporaryDirectory() as links, workspace:
        given = data_set(sys.argv[1], Path(links))
        try:
            load_model(f"models:/{given.name}@champion")
        except InputError:
            given.run("adapt")
        embedded_once = Embeddings.of(given)
        for part in sys.argv[2:] or PARTS:
            print(f"{given.name}, {part}:")
            PARTS[part](given, embedded_once)
