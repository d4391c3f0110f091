"""Which label-free measure ranks encoders as a probe would: LeJEPA runs of varied quality on Fashion-MNIST."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from commands import FOUR_LAYERS
from scipy import stats
from sklearn.linear_model import LogisticRegression
from spectral_training import fit_on

from jepaflow.configs.loading import load_config
from jepaflow.configs.model import ViewsConfig
from jepaflow.configs.schema import Config
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.protocol import standardised
from jepaflow.tasks.evaluation.spectral.measures import spectral_measures, spectral_sums

RUNS = 30
SETTINGS = {
    "model.width": [32, 64, 96],
    "train.steps": [20, 100, 300, 600],
    "train.lr": [2e-4, 2e-3, 1e-2, 5e-2],
    "model.sigreg_weight": [0.0, 0.005, 0.05, 0.5],
    "views.crop": [[0.1, 1.0], [0.5, 1.0], [0.9, 1.0]],
}
MEASURES = ["rankme", "lidar", "alpha", "participation_ratio", "view_correlation", "spread"]
# These two depend on the views, so they are taken twice: with the same views for every run, and with each run's own.
VIEW_MEASURES = ["lidar", "view_correlation"]
MEASURES += [f"own_{name}" for name in VIEW_MEASURES]
COMMON_VIEWS = ViewsConfig(count=4)
PROBES = ["probe_2000", "probe_100"]
FITTED, SCORED, MEASURED = 2000, 3000, 2000
RESAMPLES = 1000


def base_config() -> Config:
    return load_config(
        FOUR_LAYERS, {"federation.sites": 1, "federation.partition": "iid", "views": ViewsConfig().model_dump()}
    )


def settings() -> Iterator[dict[str, object]]:
    """Each value of a setting comes about equally often, in an order of its own."""
    generator = np.random.default_rng(1)
    places = {key: generator.permutation(RUNS) % len(values) for key, values in SETTINGS.items()}
    for run in range(RUNS):
        yield {"seed": 100 + run} | {key: values[places[key][run]] for key, values in SETTINGS.items()}  # type: ignore[index]


def assess(data: PreparedData, overrides: dict[str, object]) -> dict[str, float]:
    config, holdout = load_config(base_config(), overrides), Samples(data.sites[0].holdout)
    objective = fit_on(data, config)
    common = build_objective(config.model_copy(update={"views": COMMON_VIEWS}), data.spec).eval()
    common.load_state_dict(objective.weights())
    measures, own = (
        spectral_measures([("all", spectral_sums(model, holdout, config, np.arange(MEASURED)))]).scalars()
        for model in (common, objective)
    )
    measures |= {f"own_{name}": own[name] for name in VIEW_MEASURES}
    pool = Pool.of([holdout], FITTED + SCORED)
    features = standardised(pool.embed(objective.embedder()), np.arange(FITTED))
    labels = pool.column(lambda samples: samples.labels(data.targets[0].name))

    def accuracy(rows: np.ndarray) -> float:
        probe = LogisticRegression(C=0.1, max_iter=300, tol=1e-3).fit(features[rows], labels[rows])
        return 100 * float(probe.score(features[FITTED:], labels[FITTED:]))

    by_class = np.stack([np.flatnonzero(labels[:FITTED] == label)[:50] for label in range(10)])
    few = float(np.mean([accuracy(draw.flatten()) for draw in np.split(by_class, 5, axis=1)]))
    return measures | {"probe_2000": accuracy(np.arange(FITTED)), "probe_100": few}


def spearman(a: np.ndarray, b: np.ndarray) -> str:
    """With a 95% interval from resampling the runs."""
    draws = np.random.default_rng(0).integers(len(a), size=(RESAMPLES, len(a)))
    resampled = stats.pearsonr(stats.rankdata(a[draws], axis=1), stats.rankdata(b[draws], axis=1), axis=1).statistic
    low, high = np.percentile(resampled, [2.5, 97.5])
    return f"{stats.spearmanr(a, b).statistic:+.2f} ({low:+.2f} to {high:+.2f})"


def report(runs: pd.DataFrame) -> None:
    print(runs[[*SETTINGS, *MEASURES, *PROBES]].round(4).to_string())
    # A wider encoder has both more rank and more accuracy, so ranks within a width tell what a measure adds to that.
    within = runs.groupby("model.width")[MEASURES + PROBES].rank(pct=True)
    for probe, measure in itertools.product(PROBES, MEASURES):
        overall, alike = (spearman(table[measure].to_numpy(), table[probe].to_numpy()) for table in (runs, within))
        print(f"{probe:<11} {measure:<20} all runs {overall}   within a width {alike}")


def main() -> None:
    torch.set_num_threads(1)
    data = prepare_data(base_config(), Workspace.current().cache)
    report(pd.DataFrame([overrides | assess(data, overrides) for overrides in settings()]))


if __name__ == "__main__":
    main()
