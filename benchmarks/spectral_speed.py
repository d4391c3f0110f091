"""What the spectral stage costs: `million` embeddings of width 512, or `recoverability` at its defaults."""

import argparse
import resource
import time
from collections.abc import Iterator

import torch
from commands import FOUR_LAYERS
from torch import Tensor

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.spectral.measures import CHUNK, FeatureMoments, spectral_measures
from jepaflow.tasks.evaluation.spectral.recoverability import recoverability, recoverability_sums

WIDTH = 512
SITE_SIZES = (500_000, 300_000, 150_000, 50_000)
ALPHA = 1.0
VIEW_CORRELATION = 0.8


def million() -> None:
    """Every label-free measure of a million samples, each with two views. Drawing the numbers is not timed."""
    scales = torch.arange(1, WIDTH + 1) ** (-ALPHA / 2)
    generator, drawing = torch.Generator().manual_seed(0), 0.0

    def sites() -> Iterator[tuple[str, dict[str, Tensor]]]:
        nonlocal drawing
        for site, size in enumerate(SITE_SIZES):
            total = FeatureMoments.empty(WIDTH)
            for start in range(0, size, CHUNK):
                began = time.process_time()
                draws = torch.randn(3, min(CHUNK, size - start), WIDTH, generator=generator) * scales
                views = draws[0] + draws[1:] * (1 / VIEW_CORRELATION - 1) ** 0.5
                drawing += time.process_time() - began
                total += FeatureMoments.of(draws[0], views)
            yield str(site), total.tensors()

    began = time.process_time()
    measures = spectral_measures(sites())
    seconds, peak = time.process_time() - began - drawing, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{measures.samples:,} samples: {seconds:.1f} CPU-seconds; the process's peak is {peak:.0f} MiB")
    print(
        f"α {measures.alpha:.4f} (true {ALPHA}); correlation {measures.view_correlation:.4f} (true {VIEW_CORRELATION})"
    )


def default_recoverability() -> None:
    config = load_config(FOUR_LAYERS)
    data = prepare_data(config, Workspace.current().cache)
    objective = build_objective(config, data.spec).eval()
    began = time.process_time()
    sums = [recoverability_sums(objective, Samples(site.holdout), data.targets, config) for site in data.sites]
    summed = time.process_time()
    clean = recoverability(sums, data.targets, config).table[data.targets[0].name][0]
    size = sum(tensor.nbytes for tensor in sums[0].values()) / 2**20
    print(
        f"{len(sums)} sites, {clean.samples} samples, {objective.embedder().features} features, {size:.0f} MiB a site"
    )
    print(f"CPU-seconds: {summed - began:.1f} at the sites, {time.process_time() - summed:.1f} at the coordinator")


def main() -> None:
    cases = {"million": million, "recoverability": default_recoverability}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    torch.set_num_threads(1)
    cases[parser.parse_args().case]()


if __name__ == "__main__":
    main()
