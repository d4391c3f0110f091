"""Make this release's remote sites for test_sites.py: `python tests/release/make_sites.py`.

One adapts a tiny DINOv2 of random weights to scikit-learn's digits, and one trains on made-up pulses.
No private key is kept.
"""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import torch
import transformers
import yaml
from make_workspace import HOME, archived, remove
from sklearn.datasets import load_digits

import jepaflow
from jepaflow.configs.loading import load_config
from jepaflow.tasks.registry.initial_weights import resolve_init
from jepaflow.tasks.remote.keys import coordinator_key_path, create_key, public_text

STORE = f"file://{HOME}/bucket"
SMALL = {"federation.rounds": 2, "train.threads": 1, "train.precision": "float32", "model.projector": [16, 8]}
LEFT_OUT = ("data", "site.key", "workspace/cache", "**/fetched", "**/scratch", "**/runs", "**/report.html")
RECORDS, RATE, SECONDS = 120, 25, 48


def digits(home):
    """Returns the run's config, the site's `data`, and an input to keep."""
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    published = HOME / "published"
    transformers.Dinov2Model(transformers.Dinov2Config(**shape, initializer_range=0.1)).save_pretrained(published)
    sizes = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    transformers.BitImageProcessorPil(**sizes).save_pretrained(published)
    images = np.rint(load_digits().images[:600] * (255 / 16)).astype(np.uint8)
    np.savez(home / "data" / "digits.npz", images=images, labels=load_digits().target[:600])
    np.save(home / "input.npy", images[:20])
    changes = {"model.init": f"hf:{published}", "data.image_size": 16, "adapt.embedding": "network", "train.steps": 200}
    return load_config("adapt", SMALL | changes), {"source": "data/digits.npz"}, home / "input.npy"


def pulses(home):
    random, times = np.random.default_rng(0), np.arange(RATE * SECONDS) / RATE
    rates = pd.Series(random.uniform(50, 150, RECORDS), [f"r{number}" for number in range(RECORDS)], name="bpm")
    for name, bpm in rates.items():
        ppg, motion = random.normal(0, random.uniform(0.1, 1), (2, len(times)))
        table = pd.DataFrame({"time": times, "ppg": ppg + np.sin(2 * np.pi * bpm / 60 * times), "acc_x": motion})
        table.round(2).to_csv(home / "data" / f"{name}.csv", index=False)
    rates.to_csv(home / "labels.csv", index_label="record")
    shutil.copy(home / "data" / "r0.csv", home / "input.csv")
    changes = {"data.signals": {"rate": RATE, "stride": 8}, "train.steps": 1600}
    config = load_config("signals", SMALL | changes | {"model.width": 16, "model.depth": 3})
    return config, {"source": "data", "kind": "signal", "labels": "labels.csv"}, home / "input.csv"


def take_part(make, coordinator):
    name, home = make.__name__, HOME / make.__name__
    (home / "data").mkdir(parents=True)
    config, data, kept_input = make(home)
    sites = {"north": {"key": public_text(create_key(home / "site.key"))}}
    config = load_config(
        config, {"name": name, "federation.sites": sites, "runner": {"kind": "remote", "store": STORE}}
    )
    settings = {"name": "north", "store": STORE, "coordinator": coordinator, "private_key": "site.key", "data": data}
    frozen = resolve_init(config).config.model.frozen
    (home / "site.yaml").write_text(yaml.safe_dump(settings | {"frozen_models": [frozen] if frozen else []}))
    at_site = os.environ | {"JEPAFLOW_WORKSPACE": str(home / "workspace")}
    with subprocess.Popen([sys.executable, "-P", "-m", "jepaflow", "site", "serve"], cwd=home, env=at_site) as server:
        try:
            summary = jepaflow.run(config)
        finally:
            server.terminate()
    if summary.status != "promoted":
        sys.exit(f"The run was {summary.status}: {summary.reason}")
    model = jepaflow.load(home / "workspace" / "sites" / "north" / "models" / name / "1")
    outputs = {key: values.tolist() for key, values in model.predict(kept_input).items() if key != "names"}
    (home / "outputs.json").write_text(json.dumps(outputs))
    remove(home, LEFT_OUT)


if __name__ == "__main__":
    with archived("sites"):
        key = public_text(create_key(coordinator_key_path()))
        for each in (digits, pulses):
            take_part(each, key)
        remove(HOME, ("workspace", "bucket", "published"))
