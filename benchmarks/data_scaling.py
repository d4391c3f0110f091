"""How the data stage's time and memory grow with ten times the data. Linux only.

    python benchmarks/data_scaling.py

The data is generated, since only its size matters here. Each measurement has a process of its own.
"""

import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jepaflow.configs.schema import Config
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import Selection

BATCH = 64


def write_jpegs(folder: Path, count: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    for index in range(count):
        Image.fromarray(random.integers(0, 256, (64, 64, 3), dtype=np.uint8)).save(folder / f"{index}.jpg")
    (folder / "labels.csv").write_text("file,label\n" + "".join(f"{index},{index % 10}\n" for index in range(count)))
    return {}


def write_array(folder: Path, count: int) -> dict[str, Any]:
    np.save(folder / "images.npy", np.random.default_rng(0).integers(0, 256, (count, 28, 28), dtype=np.uint8))
    return {}


def write_recording(folder: Path, hours: int) -> dict[str, Any]:
    random, seconds = np.random.default_rng(0), np.arange(3600 * 125) / 125
    beats = 1000 * np.column_stack([np.sin(3.9 * seconds) ** 40, np.sin(7.8 * seconds)])
    with (folder / "long.dat").open("wb") as file:
        for _ in range(hours):
            (beats + random.normal(0, 10, beats.shape)).astype("<i2").tofile(file)
    signals = "".join(f"long.dat 16 1000 16 0 0 0 0 {name}\n" for name in ("II", "PLETH"))
    (folder / "long.hea").write_text(f"long 2 125 {hours * len(seconds)}\n{signals}")
    return {"kind": "signal"}


CASES: dict[str, tuple[Callable[[Path, int], dict[str, Any]], int]] = {
    "JPEG files of 64×64, with a labels table": (write_jpegs, 1_000),
    "28×28 images in one array": (write_array, 20_000),
    "hours in one WFDB record": (write_recording, 5),
}


def megabytes(field: str) -> float:
    found = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[0]) / 1024


def prepare_twice(config: Config, cache: Path) -> tuple[float, float, float, Selection]:
    """CPU seconds with an empty cache and with a full one, the peak memory, and the training samples."""
    seconds = []
    for _ in range(2):
        start = time.process_time()
        data = prepare_data(config, cache)
        seconds.append(time.process_time() - start)
    return seconds[0], seconds[1], megabytes("VmHWM"), data.sites[0].train


def read_an_epoch(train: Selection) -> tuple[float, float]:
    """Microseconds a shuffled batch, and the anonymous memory that opening and reading all samples adds."""
    from jepaflow.tasks.data.samples import Samples

    order, before = np.random.default_rng(0).permutation(train.count), megabytes("RssAnon")
    samples, start = Samples(train), time.process_time()
    batches = sum(1 for _ in samples.batches(BATCH, order))
    return 1e6 * (time.process_time() - start) / batches, megabytes("RssAnon") - before


def main() -> None:
    print("| data | first run, CPU s | second run, CPU s | peak MB | µs a batch | MB added by an epoch |")
    print("|---|---|---|---|---|---|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, (write, usual) in CASES.items():
            for size in (usual, 10 * usual):
                with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as cache:
                    data = {"source": source, "holdout": 1e-6, **write(Path(source), size)}
                    config = Config.model_validate({"data": data})
                    first, second, peak, train = pool.submit(prepare_twice, config, Path(cache)).result()
                    batch, added = pool.submit(read_an_epoch, train).result()
                print(f"| {size:,} {name} | {first:.1f} | {second:.2f} | {peak:.0f} | {batch:.0f} | {added:.1f} |")


if __name__ == "__main__":
    main()
