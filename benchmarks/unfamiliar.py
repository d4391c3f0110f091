"""Whether the `adapt` model of blood-cells knows when not to answer: false alarms, detection and calibration.

    python benchmarks/unfamiliar.py

One run gets 200 random labels of the pool. All figures are from `predict`, on images that nothing was chosen on.
It uses a new workspace unless JEPAFLOW_WORKSPACE names one, and exits with 1 if a target is missed.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from adapt import DATA, data_set
from commands import empty_workspace

import jepaflow
from jepaflow.tasks.evaluation.novelty import MAX_FALSE_ALARMS
from jepaflow.tasks.evaluation.stored_heads import calibration_error

LABELS, FOREIGN_IMAGES, MAX_CALIBRATION_ERROR = 200, 1000, 0.05
MIN_FLAGGED = {"eurosat": 0.99, "blood-labs/tecom": 0.9}


def drawn(folder: Path, count: int) -> list[Path]:
    files = sorted(folder.rglob("*.jpg"))
    return [files[place] for place in np.random.default_rng(0).permutation(len(files))[:count]]


def main(folder: Path) -> bool:
    data, table = data_set("blood-cells", folder), folder / "labels.csv"
    rows = (f"{file.relative_to(data.pool)},{file.parent.name}" for file in drawn(data.pool, LABELS))
    table.write_text("\n".join(["name,label", *rows]))
    model = jepaflow.load(data.run("adapt", "registry.promote=false", labels=str(table))["model_uri"])

    own = model.predict(data.test)
    right = own["label"] == np.array([Path(name).parent.name for name in own["names"]])
    errors = [calibration_error(each, right) for each in (own["probabilities"].max(1), own["confidence"])]
    print(f"its test set: {own['unfamiliar'].mean():.1%} of {len(right):,} flagged; accuracy {right.mean():.1%}")
    print(f"  calibration error: {errors[0]:.3f} of the probabilities, {errors[1]:.3f} of confidence", flush=True)
    met = own["unfamiliar"].mean() <= MAX_FALSE_ALARMS and max(errors) <= MAX_CALIBRATION_ERROR
    for name, least in MIN_FLAGGED.items():
        other = model.predict(drawn(DATA / name, FOREIGN_IMAGES))
        print(f"{name}: {other['unfamiliar'].mean():.1%} of {len(other['names']):,} flagged")
        probability, confidence = other["probabilities"].max(1).mean(), other["confidence"].mean()
        print(f"  mean probability {probability:.2f}, confidence {confidence:.3f}")
        met &= other["unfamiliar"].mean() >= least
    return bool(met)


if __name__ == "__main__":
    workspace = contextlib.nullcontext() if "JEPAFLOW_WORKSPACE" in os.environ else empty_workspace()
    with tempfile.TemporaryDirectory() as scratch, workspace:
        sys.exit(not main(Path(scratch)))
