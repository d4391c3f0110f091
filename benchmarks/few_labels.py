"""From EuroSAT with all but 200 labels withheld to a served classifier, by the commands of docs/models.md alone.

    python benchmarks/few_labels.py ../shared/data/eurosat/images EMPTY_FOLDER

Exits with 1 unless the served model's accuracy on the withheld labels lies within the interval that the report gave.
"""

import csv
import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs" / "models.md"
KEPT_LABELS = 200
DOCUMENTED_PORT = "5001"
IMAGES_A_REQUEST = 200


def lay_out(images: Path, folder: Path) -> dict[str, str]:
    """Writes the tiles under names that say nothing of their class, and returns the labels that it withheld."""
    paths = sorted(images.glob("*/*.jpg"))
    random.Random(0).shuffle(paths)
    labels = [(f"{place:04}.jpg", path.parent.name) for place, path in enumerate(paths)]
    (folder / "tiles").mkdir(parents=True)
    for path, (name, _) in zip(paths, labels, strict=True):
        shutil.copyfile(path, folder / "tiles" / name)
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file", "class"), *labels[:KEPT_LABELS]])
    return dict(labels[KEPT_LABELS:])


def served_labels(serve: str, client: str, paths: list[Path], folder: Path) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve, client = (text.replace(DOCUMENTED_PORT, str(port)) for text in (serve, client))
    defined: dict = {}
    exec(client, defined)
    server = subprocess.Popen(["bash", "-c", serve], cwd=folder, start_new_session=True, stdout=subprocess.DEVNULL)
    try:
        while not listening(port):
            assert server.poll() is None, "the server ended"
            time.sleep(0.5)
        batches = (paths[start : start + IMAGES_A_REQUEST] for start in range(0, len(paths), IMAGES_A_REQUEST))
        return [label for batch in batches for label in defined["classify"](batch)]
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main(images: Path, folder: Path) -> bool:
    train_and_predict, serve, client = re.findall(r"```\w+\n(.*?)```", DOCS.read_text(), re.DOTALL)[:3]
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["no_proxy"] = "127.0.0.1"
    withheld = lay_out(images, folder)
    subprocess.run(["bash", "-ec", train_and_predict], cwd=folder, check=True)
    (summary,) = folder.glob(".jepaflow/runs/*/summary.json")
    (probe,) = [each for each in json.loads(summary.read_text())["probes"] if each["kind"] == "linear"]
    with (folder / "predictions.csv").open(newline="") as file:
        predicted = {row["name"]: row["label"] for row in csv.DictReader(file)}
    labels = served_labels(serve, client, [folder / "tiles" / name for name in withheld], folder)
    served = dict(zip(withheld, labels, strict=True))

    accuracy = sum(served[name] == label for name, label in withheld.items()) / len(withheld)
    low, high = probe["interval"]
    print(f"reported, {probe['protocol']} on {probe['n']} labels: {probe['trained']:.1%} ({low:.1%} to {high:.1%})")
    print(f"untrained: {probe['untrained']:.1%}; raw pixels: {probe['raw']:.1%}")
    print(f"served, on {len(withheld):,} withheld labels: {accuracy:.1%}")
    print(f"served and `predict` disagree on {sum(served[name] != predicted[name] for name in served)}")
    return low <= accuracy <= high


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1]), Path(sys.argv[2]).resolve()) else 1)
