"""Whole `jepaflow shards` commands on a 1 GB model, against `sha256sum` on the same file (Linux).

    python benchmarks/shards.py [--megabytes 1000] [--repeats 3] [--folder SCRATCH]

Files are in the page cache for both sides; split, repair and join also wait until the disk has what they wrote.
Some builds of sha256sum do not use the CPU's SHA instructions, so Python's hashlib is timed as well.
"""

import argparse
import filecmp
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jepaflow.tasks.sharding.header import build_header
from jepaflow.tasks.sharding.specs import TensorSpec, chunks

WIDTH = 1024
HASHLIB = "import hashlib, sys; hashlib.file_digest(open(sys.argv[1], 'rb'), 'sha256')"


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float


def write_model(path: Path, megabytes: int) -> None:
    """A transformer's shapes: 50 MB a block, and an embedding that takes the rest, a fifth or more."""
    shapes = {"qkv": (3 * WIDTH, WIDTH), "out": (WIDTH, WIDTH), "up": (4 * WIDTH, WIDTH), "down": (WIDTH, 4 * WIDTH)}
    specs = {
        f"blocks.{block}.{layer}.{name}": TensorSpec(dtype="F32", shape=part)
        for block in range(megabytes * 4 // 5 // 50)
        for layer, shape in shapes.items()
        for name, part in (("weight", shape), ("bias", shape[:1]))
    }
    rest = megabytes * 10**6 - sum(spec.nbytes for spec in specs.values())
    specs["embedding.weight"] = TensorSpec(dtype="F32", shape=(rest // (4 * WIDTH), WIDTH))
    header, source = build_header(specs, {"format": "pt"}), random.Random(0)
    with path.open("wb") as file:
        file.write(header.content)
        for _, size in chunks(0, header.size - len(header.content)):
            file.write(source.randbytes(size))
        file.flush()
        os.fsync(file.fileno())


def measure(*command: str | Path) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def one_pass(model: Path, strategies: list[str]) -> Iterator[tuple[str, Cost]]:
    command = (Path(sys.executable).with_name("jepaflow"), "shards")
    folder, joined = model.with_name("shards"), model.with_name("joined.safetensors")
    yield "sha256sum", measure("sha256sum", model)
    yield "hashlib", measure(sys.executable, "-c", HASHLIB, model)
    for strategy in strategies:
        yield f"{strategy} split", measure(*command, "split", model, folder, "--strategy", strategy)
        yield f"{strategy} verify", measure(*command, "verify", folder)
        (folder / "data-001.safetensors").unlink()
        yield f"{strategy} repair", measure(*command, "repair", folder)
        yield f"{strategy} join", measure(*command, "join", folder, joined)
        if not filecmp.cmp(model, joined, shallow=False):
            sys.exit("The joined file differs from the original.")
        shutil.rmtree(folder)
        joined.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--strategies", nargs="+", default=["layer_wise", "tensor_parallel"])
    parser.add_argument("--folder", type=Path, help="where to put the scratch files: 3.3 times the model")
    options = parser.parse_args()
    costs = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        model = Path(scratch, "model.safetensors")
        write_model(model, options.megabytes)
        for _ in range(options.repeats):
            for name, cost in one_pass(model, options.strategies):
                costs[name].append(cost)
    medians = {name: Cost(*map(statistics.median, zip(*found, strict=True))) for name, found in costs.items()}
    baseline = medians["sha256sum"]
    print(f"{'median of ' + str(options.repeats):24} seconds  × sha256sum  CPU seconds  × sha256sum  peak MB")
    for name, (seconds, cpu_seconds, peak) in medians.items():
        print(
            f"{name:24} {seconds:7.2f} {seconds / baseline.seconds:12.2f} "
            f"{cpu_seconds:12.2f} {cpu_seconds / baseline.cpu_seconds:12.2f} {peak:8.0f}"
        )


if __name__ == "__main__":
    main()
