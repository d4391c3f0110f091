"""Prints the test accuracies of saved weights, read at a layer.   python score.py FOLDER ROUND:DEPTH..."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from fashion_probe import probe_accuracies
from federated import load
from recipe import Network


def accuracies(weights: Path, depth: int) -> tuple[float, float]:
    network = load(Network(), list(np.load(weights).values())).eval()

    @torch.no_grad()
    def embed(images: np.ndarray) -> np.ndarray:
        batches = torch.tensor(images)[:, None].split(250)
        return torch.cat([network.embed(batch / 255, depth) for batch in batches]).numpy()

    return probe_accuracies(embed)


def main() -> None:
    found = {}
    for argument in sys.argv[2:]:
        number, depth = argument.split(":")
        found[argument] = accuracies(Path(sys.argv[1], f"{number}.npz"), int(depth))
    print(json.dumps(found))


if __name__ == "__main__":
    main()
