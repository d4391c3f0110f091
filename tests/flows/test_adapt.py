"""Two remote labs adapt the real DINOv2 to their blood cells. Only the coordinator reaches the hub."""

import contextlib
import os
import subprocess
import sys

import pytest
import yaml

import jepaflow
from jepaflow.configs.loading import load_config
from jepaflow.tasks.registry.initial_weights import resolve_init
from jepaflow.tasks.remote.keys import coordinator_key_path, create_key, public_text, read_key

pytestmark = pytest.mark.slow
SIZE = {"data.image_size": 70, "data.holdout": 0.15, "train.steps": 480, "federation.rounds": 6, "train.threads": 1}


@contextlib.contextmanager
def serving(home, images, settings):
    for image in images:
        (home / "cells" / image.parent.name).mkdir(parents=True, exist_ok=True)
        (home / "cells" / image.parent.name / image.name).symlink_to(image)
    (home / "site.yaml").write_text(yaml.safe_dump(settings | {"private_key": "key", "data": {"source": "cells"}}))
    apart = {"JEPAFLOW_WORKSPACE": str(home / "workspace"), "HF_HOME": str(home / "hub"), "HF_HUB_OFFLINE": "1"}
    line = [sys.executable, "-P", "-m", "jepaflow", "site", "serve", str(home / "site.yaml")]
    with subprocess.Popen(line, env=os.environ | apart) as server:
        try:
            yield
        finally:
            server.terminate()


def test_sites_without_the_hub_register_a_model_that_beats_the_frozen_one(workspace, shared_data, tmp_path):
    pytest.importorskip("transformers")
    path, store = coordinator_key_path(), f"file://{tmp_path}/bucket"
    coordinator = public_text(read_key(path, "") if path.exists() else create_key(path))
    keys = {name: {"key": public_text(create_key(tmp_path / name / "key"))} for name in ("north", "south")}
    config = load_config("adapt", SIZE | {"views.turns": True, "federation.sites": keys, "runner": {"store": store}})
    digest = resolve_init(config).config.model.frozen
    cells = [sorted(folder.glob("*.jpg")) for folder in sorted((shared_data / "blood-cells" / "pool").iterdir())]
    with contextlib.ExitStack() as stack:
        for place, name in enumerate(keys):
            settings = {"name": name, "store": store, "coordinator": coordinator, "frozen_models": [digest]}
            own = [image for images in cells for image in images[place:100:2]]
            stack.enter_context(serving(tmp_path / name, own, settings))
        summary = jepaflow.run(config)

    assert summary.status == "promoted" and not summary.rejections, summary.reason
    (head,), (frozen,) = summary.heads, summary.baselines
    assert head["features"] != "published" and frozen["name"] == "frozen model as published"
    assert head["value"] > frozen["interval"][1]
    for name in keys:
        assert [file.stem for file in (tmp_path / name / "workspace" / "frozen").iterdir()] == [digest]
        assert not list((tmp_path / name).glob("hub/**/*.safetensors"))
    unseen = [image for images in cells for image in images[100:108]]
    labels = jepaflow.load(summary.model_uri).predict(unseen)["label"]
    assert sum(label == image.parent.name for label, image in zip(labels, unseen, strict=True)) > 0.8 * len(unseen)
