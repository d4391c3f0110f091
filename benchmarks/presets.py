"""The image presets, each as one whole command from an empty workspace.

python benchmarks/presets.py [digits] [fashion-mnist] [eurosat] [ijepa]
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from commands import Measured, empty_workspace, measure, settings
from fashion_probe import probe_accuracies

import jepaflow
from jepaflow.configs.workspace import Workspace
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.federation.journal import read_journal
from jepaflow.tasks.federation.run import load_run
from jepaflow.tasks.verification.candidate import candidate_of

ROOT = Path(__file__).resolve().parents[1]


def describe(name: str, run: Measured) -> None:
    summary = run.summary
    probes = "; ".join(
        f"{probe['kind']} {probe['trained']:.1%} (untrained {probe['untrained']:.1%}, raw {probe['raw']:.1%})"
        for probe in summary["probes"]
    )
    alarms = [finding["cause"] for finding in summary["faults"] if finding["severity"] != "info"]
    print(
        f"{name}: {summary['status']}, {run.seconds:.0f} s ({summary['seconds']['training']:.0f} s of rounds), "
        f"{run.gigabytes:.1f} GB, {len(summary['rejections'])} rejections, findings {alarms}; held out: {probes}",
        flush=True,
    )


def digits() -> None:
    margins = []
    for seed in range(5):
        with empty_workspace():
            describe(f"digits, seed {seed}", run := measure(["run", *settings(f"seed={seed}")]))
        margins.append(run.summary["probes"][0]["trained"] - run.summary["probes"][0]["raw"])
    print(f"digits: {100 * np.mean(margins):+.1f} points over raw pixels, from 5 labels a class")


def on_fashion_test_images(preset: str) -> None:
    with empty_workspace():
        describe(Path(preset).stem, measured := measure(["run", preset]))
        if not measured.summary["model_uri"]:
            return
        folder = Workspace.current().find_run("last")
        run = load_run(folder)
        twin = candidate_of(folder, run, read_journal(folder)[0])
        embedders: dict[str, Callable[[np.ndarray], np.ndarray]] = {
            "trained": jepaflow.load(measured.summary["model_uri"]).embed,
            "raw pixels": lambda images: images.reshape(len(images), -1) / np.float32(255),
        }
        calibrated = twin.calibrated_twin([Samples(site.train) for site in run.data.sites])
        for name, objective in (("untrained", twin.load()), ("untrained, BatchNorm calibrated", calibrated)):
            if objective:
                embedders[name] = in_batches(objective.embedder())
        for name, embed in embedders.items():
            many, few = probe_accuracies(embed)
            print(f"  {name}, on the test images: {many:.1f}% from 10,000 labels, {few:.1f}% from 100", flush=True)


def in_batches(embedder: torch.nn.Module) -> Callable[[np.ndarray], np.ndarray]:
    @torch.no_grad()
    def embed(images: np.ndarray) -> np.ndarray:
        return torch.cat([embedder(batch[:, None] / 255)[0] for batch in torch.tensor(images).split(250)]).numpy()

    return embed


def eurosat() -> None:
    with empty_workspace():
        describe("eurosat", measure(["run", "images", "--data", str(ROOT.parent / "shared/data/eurosat/images")]))


def main() -> None:
    benchmarks: dict[str, Callable[[], None]] = {
        "digits": digits,
        "fashion-mnist": lambda: on_fashion_test_images("fashion-mnist"),
        "eurosat": eurosat,
        "ijepa": lambda: on_fashion_test_images(str(ROOT / "docs/examples/ijepa-cpu.yaml")),
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
