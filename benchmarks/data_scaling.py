"""How the data stage's time and memory grow with ten times the data. Linux only.

    python benchmarks/data_scaling.py

The data is generated, since only its size matters here. Each measurement has a process of its own.
"""

import ctypes
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from jepaflow.configs.loading import load_config
from jepaflow.configs.schema import Config
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import PreparedData

BRIEF = {"data.holdout": 1e-6, "train.steps": 6, "train.batch_size": 64, "train.threads": 1, "federation.rounds": 2}


def write_jpegs(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for index in range(count):
        Image.fromarray(random.integers(0, 256, (64, 64, 3), dtype=np.uint8)).save(folder / f"{index}.jpg")
    (folder / "labels.csv").write_text("file,label\n" + "".join(f"{index},{index % 10}\n" for index in range(count)))


def write_array(folder: Path, count: int) -> None:
    np.save(folder / "images.npy", np.random.default_rng(0).integers(0, 256, (count, 28, 28), dtype=np.uint8))
    (folder / "labels.csv").write_text("id,label\n" + "".join(f"{index},{index % 10}\n" for index in range(count)))


def write_recording(folder: Path, hours: int) -> None:
    random, seconds = np.random.default_rng(0), np.arange(3600 * 125) / 125
    beats = 1000 * np.column_stack([np.sin(3.9 * seconds) ** 40, np.sin(7.8 * seconds)])
    with (folder / "long.dat").open("wb") as file:
        for _ in range(hours):
            (beats + random.normal(0, 10, beats.shape)).astype("<i2").tofile(file)
    signals = "".join(f"long.dat 16 1000 16 0 0 0 0 {name}\n" for name in ("II", "PLETH"))
    (folder / "long.hea").write_text(f"long 2 125 {hours * len(seconds)}\n{signals}")


CASES: dict[str, tuple[Callable[[Path, int], None], str, int]] = {
    "JPEG files of 64×64, with a labels table": (write_jpegs, "images", 1_000),
    "28×28 images in one array, with a labels table": (write_array, "images", 20_000),
    "hours in one WFDB record": (write_recording, "ecg-ppg", 5),
}


def megabytes(field: str) -> float:
    found = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[0]) / 1024


def prepare_twice(config: Config, cache: Path) -> tuple[float, float, float, PreparedData]:
    """CPU seconds with an empty cache and with a full one, the peak memory, and the data."""
    seconds = []
    for _ in range(2):
        start = time.process_time()
        data = prepare_data(config, cache)
        seconds.append(time.process_time() - start)
    return seconds[0], seconds[1], megabytes("VmHWM"), data


def train(config: Config, data: PreparedData, workspace: str) -> tuple[float, float]:
    """Microseconds to read a shuffled batch, and the anonymous memory after reading every sample and training."""
    from harness import train_in_process

    from jepaflow.tasks.data.samples import Samples

    os.environ["JEPAFLOW_WORKSPACE"] = workspace
    samples = Samples(data.sites[0].train)
    order, start = np.random.default_rng(0).permutation(len(samples)), time.process_time()
    batches = sum(1 for _ in samples.batches(config.train.batch_size, order))
    reading = 1e6 * (time.process_time() - start) / batches
    train_in_process(config, data)
    ctypes.CDLL(None).malloc_trim(0)  # what the allocator happens to keep varies by more than the data adds
    return reading, megabytes("RssAnon")


def main() -> None:
    print("| data | first run, CPU s | second run, CPU s | peak MB | µs a batch | MB in training |")
    print("|---|---|---|---|---|---|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, (write, preset, usual) in CASES.items():
            for size in (usual, 10 * usual):
                with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as workspace:
                    write(Path(source), size)
                    config = load_config(preset, {"data.source": source, **BRIEF})
                    first, second, peak, data = pool.submit(prepare_twice, config, Path(workspace, "cache")).result()
                    batch, held = pool.submit(train, config, data, workspace).result()
                print(f"| {size:,} {name} | {first:.1f} | {second:.2f} | {peak:.0f} | {batch:.0f} | {held:.0f} |")


if __name__ == "__main__":
    main()
