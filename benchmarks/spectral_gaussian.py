"""The `spectral` objective against the closed form for Gaussian data."""

import itertools
import math

import torch
from spectral_training import fit
from torch import Generator, Tensor

from jepaflow.configs.schema import Config
from jepaflow.models.batch import Batch
from jepaflow.models.diffusion import diffuse
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective
from jepaflow.models.objectives.registry import build_objective
from jepaflow.models.objectives.spectral import Agreement
from jepaflow.models.seeding import seed_for

VARIANCES = 40 * 0.7 ** torch.arange(20)
OUTPUTS = 3
ALPHA_BARS = (0.02, 0.05, 0.1)
TEST_SAMPLES = 100_000
# A vector is an image of one pixel, on which the convnet is a perceptron. Nothing is standardised.
SPEC = InputSpec(kind="image", channels=tuple(map(str, range(20))), size=(1, 1), mean=(0,) * 20, std=(1,) * 20)


def gaussian_config(seed: int) -> Config:
    return Config.model_validate(
        {
            "seed": seed,
            "model": {"objective": "spectral", "width": 32, "depth": 1, "projector": (32, 1)},
            # Under the linear schedule these timesteps take ᾱ from 0.13 to 0.015.
            "spectral": {"outputs": OUTPUTS, "train_timesteps": (450, 640), "embed_timestep": 540, "chunk": 512},
            "train": {"steps": 600, "batch_size": 512, "lr": 1e-2},
        }
    )


def true_eigenvalues(alpha_bar: float) -> list[float]:
    """The largest of λ_k = ᾱ·s_k / (ᾱ·s_k + 1 − ᾱ) and their products; none of higher degree can be among them."""
    linear = (alpha_bar * VARIANCES / (alpha_bar * VARIANCES + 1 - alpha_bar)).tolist()
    factors = (itertools.combinations_with_replacement(linear, degree) for degree in range(1, OUTPUTS + 1))
    return sorted(map(math.prod, itertools.chain(*factors)), reverse=True)[:OUTPUTS]


def draw(count: int, generator: Generator) -> Tensor:
    return (torch.randn(count, len(VARIANCES), generator=generator) * VARIANCES.sqrt())[:, :, None, None]


def trained(config: Config) -> Objective:
    ids, generator = torch.arange(config.train.batch_size), Generator().manual_seed(seed_for(config.seed, "samples"))
    return fit(config, SPEC, lambda _: Batch({"x": draw(len(ids), generator)}, ids, ids))


@torch.no_grad()
def learned_eigenvalues(objective: Objective, alpha_bar: float) -> list[float]:
    """The correlations of matching columns, as the objective logs them, on fresh samples."""
    embedder, generator = objective.embedder(), Generator().manual_seed(12345)
    x = draw(TEST_SAMPLES, generator)
    views = diffuse(x, torch.randn(2, *x.shape, generator=generator), alpha_bar, embedder.normalise)
    pair = torch.cat([embedder.embed_noisy(view, alpha_bar) for view in views], 1)
    return sorted(Agreement.of(pair, Config().spectral.ridge).correlations.tolist(), reverse=True)


def main() -> None:
    torch.set_num_threads(1)
    for seed in range(3):
        config = gaussian_config(seed)
        models = {"trained": trained(config), "untrained": build_objective(config, SPEC)}
        for alpha_bar, (name, objective) in itertools.product(ALPHA_BARS, models.items()):
            truth, found = true_eigenvalues(alpha_bar), learned_eigenvalues(objective, alpha_bar)
            error = max(abs(a - b) for a, b in zip(truth, found, strict=True))
            rows = [" ".join(f"{value:.3f}" for value in values) for values in (truth, found)]
            print(f"seed {seed}  ᾱ {alpha_bar:<4}  true {rows[0]}  {name:>9} {rows[1]}  largest error {error:.3f}")


if __name__ == "__main__":
    main()
