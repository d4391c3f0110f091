"""The `adapt` preset against the frozen models, by balanced accuracy on a test set that nothing is chosen on.

    python benchmarks/adapt.py SET [PART...]

SET is eurosat, blood-cells, office-caltech or fashion-mnist. The PARTs are those of `PARTS`, by default `adapt`.
Runs get no labels, and share one new workspace unless JEPAFLOW_WORKSPACE names one. Set HF_HOME to keep the downloads.
"""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from commands import empty_workspace, measure, settings
from sklearn.linear_model import RidgeClassifier, RidgeClassifierCV
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import normalize

from jepaflow.configs.adapt import EMBEDDINGS
from jepaflow.configs.loading import load_config
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.embedder import Embedder
from jepaflow.models.frozen.model import samples_a_second
from jepaflow.models.frozen.store import frozen_path
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.images.idx import read_array
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.registry.published import load_published
from jepaflow.tasks.registry.versions import load_model
from jepaflow.tasks.run.description import load_run
from jepaflow.tasks.run.journal import read_journal
from jepaflow.tasks.sharding.store import Store

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
FASHION = Path("/usr/share/datasets/fashion-mnist")
LABELS_A_CLASS, DRAWS = 5, 10
STUDENT = ("data.image_size=48", "train.steps=2000", "views.window=null", "registry.promote=false")


@dataclass(frozen=True)
class DataSet:
    name: str
    pool: Path
    test: Path
    turns: bool

    def run(self, preset: str, *changes: str, labels: str = "none") -> dict:
        given = settings(f"name={self.name}", f"data.labels={labels}", f"views.turns={self.turns}", *changes)
        measured = measure(["run", preset, "--data", str(self.pool), *given])
        summary = measured.summary
        print(f"  {summary['status']} in {measured.seconds:.0f} s and {measured.gigabytes:.2f} GB: {summary['reason']}")
        return summary

    def score(self, title: str, embedder: Embedder, spec: InputSpec) -> None:
        (pool, known), (test, truth) = (embedded(source, embedder, spec) for source in (self.pool, self.test))
        pool, test = normalize(pool - pool.mean(0)), normalize(test - pool.mean(0))
        draw, count = np.random.default_rng(0), LABELS_A_CLASS * len(set(known))
        few = [
            RidgeClassifier(class_weight="balanced").fit(pool[rows], known[rows])
            for rows in (draw.permutation(len(pool))[:count] for _ in range(DRAWS))
        ]
        whole = RidgeClassifierCV(np.logspace(-3, 1, 9), class_weight="balanced").fit(pool, known)
        *few_scores, score = (100 * balanced_accuracy_score(truth, head.predict(test)) for head in (*few, whole))
        print(f"{self.name}, {title}: {np.mean(few_scores):.1f} / {score:.1f}", flush=True)

    def score_run(self, title: str, summary: dict, embedding: str | None = None) -> None:
        """From the run's own store, so a rejected one is scored too, and through the cache of frozen features."""
        folder = Workspace.current().find_run(summary["run_id"])
        run, record = load_run(folder), read_journal(folder)[-1]
        objective = build_objective(load_config(run.config, {"adapt.embedding": embedding or "auto"}), run.data.spec)
        objective.load_state_dict(Store(str(folder.store)).get(record.result).tensors)
        self.score(title, objective.eval().embedder(), run.data.spec)


def embedded(source: Path, embedder: Embedder, spec: InputSpec) -> tuple[np.ndarray, np.ndarray]:
    data = prepare_data(load_config("images", {"data.source": source}), Workspace.current().cache, spec=spec)
    pool, target = Pool.of([Samples(site.labelled) for site in data.sites]), data.targets[0]
    places = pool.column(lambda samples: samples.labels(target.name)).astype(int)
    return pool.embed(embedder).astype(np.float64), np.array(target.classes)[places]


def adapt(data: DataSet) -> None:
    summary = data.run("adapt")
    for embedding in EMBEDDINGS:
        data.score_run(embedding, summary, embedding)


def again(data: DataSet) -> None:
    data.score_run("another seed, on cached features", data.run("adapt", "seed=1"))


def sites(data: DataSet) -> None:
    """The labels only share the images out. The embedding is fixed, so that they choose nothing."""
    changes = ("federation.sites=4", "federation.partition=by_class", "adapt.embedding=network")
    summary = data.run(
        "adapt", *changes, "federation.server_optimizer=nesterov", "registry.promote=false", labels="auto"
    )
    data.score_run("four sites that share no class", summary)
    folder = Workspace.current().find_run(summary["run_id"])
    sent = max(entry.bytes_up for record in read_journal(folder) for entry in record.entries)
    model = frozen_path(str(load_run(folder).config.model.frozen)).stat().st_size
    print(f"  an update has {sent:,} bytes, {sent / model:.2%} of the model; {len(summary['rejections'])} rejected")


def blocks(data: DataSet) -> None:
    changes = ("adapt.blocks=2", "train.steps=150", "train.batch_size=32", "federation.rounds=3")
    summary = data.run("adapt", *changes, f"model.init=models:/{data.name}@champion", "registry.promote=false")
    data.score_run("the last two blocks trained through LoRA", summary)


def student(data: DataSet) -> None:
    teacher = f"models:/{data.name}@champion"
    summary = data.run("images", *STUDENT, "model.objective=distill", f"model.teacher={teacher}")
    data.score_run("student", summary)
    data.score_run("the same convnet by LeJEPA", data.run("images", *STUDENT))
    models = load_model(summary["model_uri"]), load_model(teacher)
    speeds = [samples_a_second(lambda x, m=m: m.embedder(None)(x)[0], m.card.spec, torch.device("cpu")) for m in models]
    print(f"  images a second: {speeds[0]:.0f} against the teacher's {speeds[1]:.0f}")


def scratch(data: DataSet) -> None:
    data.score_run("the images preset", data.run("images", "registry.promote=false"))


def frozen(uri: str, side: int) -> Callable[[DataSet], None]:
    def part(data: DataSet) -> None:
        model = load_published(uri, side)
        data.score(f"{uri} as published, at {side} pixels", model.embedder(None), model.card.spec)

    return part


PARTS = {
    "adapt": adapt,
    "again": again,
    "sites": sites,
    "blocks": blocks,
    "student": student,
    "scratch": scratch,
    "dinov2": frozen("hf:facebook/dinov2-small", 224),
    "resnet": frozen("hf:timm/resnet18.a1_in1k", 224),
}


def data_set(name: str, folder: Path) -> DataSet:
    """The pool: EuroSAT's first 400 files a class, two in three of Office-Caltech's, or 4,000 of Fashion's."""
    pool, test = folder / "pool", folder / "test"
    if name == "blood-cells":
        return DataSet(name, DATA / name / "pool", DATA / name / "test", turns=True)
    if name == "fashion-mnist":
        for part, prefix in ((pool, "train"), (test, "t10k")):
            images, labels = (
                read_array(FASHION / f"{prefix}-{kind}-ubyte.gz")[:4000] for kind in ("images-idx3", "labels-idx1")
            )
            np.savez(part, images=images, labels=labels)
        return DataSet(name, pool.with_suffix(".npz"), test.with_suffix(".npz"), turns=False)
    for place, file in enumerate(sorted((DATA / name).rglob("*.jpg"))):
        tested = int(file.stem.rpartition("_")[2]) > 400 if name == "eurosat" else place % 3 == 0
        link = (test if tested else pool) / file.parent.name / f"{place}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    return DataSet(name, pool, test, turns=name == "eurosat")


if __name__ == "__main__":
    workspace = contextlib.nullcontext() if "JEPAFLOW_WORKSPACE" in os.environ else empty_workspace()
    with tempfile.TemporaryDirectory() as links, workspace:
        chosen = data_set(sys.argv[1], Path(links))
        for name in sys.argv[2:] or ["adapt"]:
            PARTS[name](chosen)
