"""Value ranges and `exclude` at sites whose files the coordinator never sees."""

import contextlib

import numpy as np
import pytest
from PIL import Image

from jepaflow.tasks.remote.coordinator import RemoteExecutor
from jepaflow.tasks.run.preparation import prepare_run

BYTES = np.random.default_rng(0).integers(0, 256, (2, 24, 8, 8), dtype=np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "own", "changes", "high", "warned"),
    [
        ((1, 16), {}, {}, 4095, True),
        ((1, 16), {"range": [0, 4080]}, {}, 4080, False),
        ((16, 16), {}, {"data.range": [0, 5000]}, 5000, False),
        ((8, 16), {}, {}, 4095, False),
        ((257, 16), {}, {}, 65535, True),
    ],
)
def test_remote_sites_are_read_on_the_range_of_local_ones(study, tmp_path, steps, own, changes, high, warned):
    sites = {}
    for name, images, step in zip(("north", "south"), BYTES, steps, strict=True):
        (tmp_path / name).mkdir()
        for index, image in enumerate(images):
            Image.fromarray(image * np.uint16(step) if step > 1 else image).save(tmp_path / name / f"{index}.png")
        (tmp_path / name / "0_mask.png").write_text("would be an error")
        sites[name] = {"source": str(tmp_path / name), "exclude": ["*_mask.*"], **(own if name == "south" else {})}
    config = study.config(changes)
    with (
        study.serving("north", data=sites["north"]),
        study.serving("south", data=sites["south"]),
        contextlib.closing(RemoteExecutor(config)) as executor,
    ):
        there = prepare_run(config, executor)
    here = prepare_run(study.config(changes | {"federation.sites": sites}, remote=False), None)
    assert (there.spec.mean, there.spec.std) == (here.spec.mean, here.spec.std)
    assert there.spec.range.bounds == (0, high)
    of_ranges = (note for note in there.notes if "in mean brightness" not in note)
    assert any(note.startswith("Warning") for note in of_ranges) == warned
