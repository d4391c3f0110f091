"""What comes before any training or answer: the install, and commands beside their bare imports."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from commands import JEPAFLOW, empty_workspace
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
REPEATS = 5


def seconds_of(*command: object, **options: object) -> float:
    began = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True, **options)
    return time.perf_counter() - began


def import_seconds(modules: str) -> float:
    return median(seconds_of(sys.executable, "-P", "-c", f"import {modules}") for _ in range(REPEATS))


def install() -> dict:
    """What `make demo` installs, in a new clone, with no cache of packages on this machine."""
    with tempfile.TemporaryDirectory() as folder:
        seconds_of("git", "clone", ROOT, folder)
        uncached = os.environ | {"UV_NO_CACHE": "1", "PIP_NO_CACHE_DIR": "1"}
        seconds = seconds_of("make", ".venv/installed-core", cwd=folder, env=uncached)
        size = sum(path.lstat().st_size for path in Path(folder, ".venv").rglob("*"))
    return {"seconds": seconds, "gigabytes": size / 1e9}


def predict() -> dict:
    with empty_workspace(), tempfile.TemporaryDirectory() as folder:
        seconds_of(*JEPAFLOW, "run")
        image = Path(folder, "digit.png")
        Image.fromarray(np.eye(8, dtype=np.uint8) * 255).save(image)
        command = (*JEPAFLOW, "predict", "models:/digits@champion", image, "--out")
        seconds = median(seconds_of(*command, Path(folder, f"{number}.csv")) for number in range(REPEATS))
    return {"seconds": seconds, "imports": import_seconds("torch")}
