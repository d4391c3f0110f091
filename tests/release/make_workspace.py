"""Make this release's workspace for test_workspace.py: `python tests/release/make_workspace.py`.

Run it once for each release, and keep the earlier archives as they are. The data is scikit-learn's digits.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import sys
import tarfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import jepaflow
from jepaflow.cli.main import app

# A workspace holds absolute paths, so it is made at one that says nothing of the machine.
HOME = Path("/tmp/jepaflow-release")
CHECKOUT = Path(__file__).resolve().parents[2]
MODEL = "models:/kept@champion"
LEFT_OUT = ("prefect", "locks", "mlflow.db*", "cache/*/named", "cache/*/packs", "**/report.html", "**/__pycache__")
CONFIG = {
    "name": "kept",
    "seed": 0,
    "data": {"source": "digits", "image_size": 8, "channels": 1, "holdout": 0.3},
    "views": {
        "count": 2,
        "crop": [0.7, 1],
        "flip": False,
        "rotate": 15,
        "shift": 0.05,
        "gamma": 0.5,
        "brightness": 0.2,
    },
    "model": {
        "objective": "lejepa",
        "encoder": "convnet",
        "width": 16,
        "depth": 2,
        "norm": "batch",
        "pooling": "flatten",
        "projector": [24, 8],
        "sigreg_weight": 0.02,
    },
    "train": {
        "steps": 720,
        "batch_size": 64,
        "optimizer": "adamw",
        "lr": 0.01,
        "device": "cpu",
        "precision": "float32",
        "threads": 1,
    },
    # Compression and the server's momentum are here for the state that they store.
    "federation": {"sites": 2, "partition": "iid", "rounds": 6, "compression": "int8", "server_optimizer": "nesterov"},
    "sharding": {"strategy": "layer_wise", "shards": 4, "parity": 1, "keep_rounds": 1},
    "verification": {"labels_per_class": 5, "every": 3},
}


def train_and_use():
    summary = jepaflow.run(CONFIG)
    if summary.status != "promoted":
        sys.exit(f"The run was {summary.status}: {summary.reason}")
    model, images = jepaflow.load(MODEL), np.rint(load_digits().images[:20] * (255 / 16)).astype(np.uint8)
    np.savez(HOME / "outputs.npz", images=images, embeddings=model.embed(images), **model.predict(images))
    app(["export", MODEL, "--out", str(HOME / "exported.safetensors")])


def tidy(workspace):
    """Without what is made again at need, and with MLflow's database as text, which packs far smaller."""
    with contextlib.closing(sqlite3.connect(workspace / "mlflow.db")) as database:
        (workspace / "mlflow.sql").write_text("\n".join(database.iterdump()))
    remove(workspace, LEFT_OUT)


def remove(folder, patterns):
    for pattern in patterns:
        for path in list(folder.glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def remove_this_machine():
    for description in HOME.rglob("MLmodel"):
        description.write_text(description.read_text().replace(str(CHECKOUT), "jepaflow"))
    places = [os.fsencode(place) + b"/" for place in (CHECKOUT, sys.prefix, Path.home())]
    files = (path for path in HOME.rglob("*") if path.is_file())
    if telling := [str(path) for path in files if any(place in path.read_bytes() for place in places)]:
        sys.exit(f"These name a folder of this machine: {json.dumps(telling, indent=1)}")


def pack(archive):
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(HOME, ".", filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))
    shutil.rmtree(HOME)
    print(f"Wrote {archive}: {archive.stat().st_size:,} bytes.")


@contextlib.contextmanager
def archived(kind):
    """What the block leaves in HOME becomes this release's archive of that kind."""
    archive = CHECKOUT / "tests" / "release" / f"{kind}-{jepaflow.__version__}.tar.xz"
    if taken := next((path for path in (archive, HOME) if path.exists()), None):
        sys.exit(f"{taken} exists already.")
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "PREFECT_API_URL"):
        os.environ.pop(name, None)
    os.environ["JEPAFLOW_WORKSPACE"] = str(HOME / "workspace")
    HOME.mkdir()
    os.chdir(HOME)  # MLflow notes the current folder
    yield
    remove_this_machine()
    pack(archive)


if __name__ == "__main__":
    with archived("workspace"):
        train_and_use()
        tidy(HOME / "workspace")
