"""What the ECG and PPG objectives learn: heart rate on BIDMC, and true against false alarms on CinC 2015.

    python benchmarks/signals.py heart-rate [--results FOLDER] [--only ARM]...
    python benchmarks/signals.py alarms

Heart rate takes 35 training runs. Each one's result is kept in FOLDER as it ends, and is not computed again.
"""

import argparse
import itertools
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from harness import Trained, train_in_process
from scipy import signal, stats
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jepaflow.configs.loading import load_config
from jepaflow.configs.schema import Config
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.channel_groups import channel_groups
from jepaflow.models.objectives.base import Objective
from jepaflow.tasks.data.cache.selections import read_selection, write_selection
from jepaflow.tasks.data.partition import assign_sites
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import PreparedData, SiteData
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.scores import Scores, paired_gain

EXAMPLES = Path(__file__).resolve().parents[1] / "docs" / "examples"
ON_ONE_CORE = {"train.threads": 1, "train.device": "cpu"}
FOLDS = 5
# The objectives are compared in short runs of about the same CPU time, so one whose steps cost more takes fewer.
SHORT_RUNS = {"cross_lejepa": 360, "cross_contrastive": 360, "cross_jepa": 140, "lagged_jepa": 100, "signal_jepa": 150}
ARMS: dict[str, dict[str, object]] = {
    "preset": {},
    "preset-4-sites": {"federation.sites": 4},
    **{
        name: {"model.objective": name, "train.steps": steps, "federation.rounds": 2}
        for name, steps in SHORT_RUNS.items()
    },
}
# Zero-padded to this length, a spectrum at 125 Hz has a line every half beat a minute.
SPECTRUM_LINES = 16_384
PLAIN_PEAK = ("hann", 40, 200)
TUNED_PEAKS = list(itertools.product(("hann", "boxcar"), (30, 40, 50, 60), (110, 120, 130, 140, 160, 200)))


@dataclass(frozen=True)
class Windows:
    """Every window with its heart rate, its patient's number and that patient's fold."""

    data: PreparedData
    x: torch.Tensor
    heart_rate: np.ndarray
    patient: np.ndarray
    fold: np.ndarray


def read_bidmc(config: Config) -> Windows:
    data = prepare_data(config, Workspace.current().cache)
    samples = Samples(data.sites[0].labelled)
    rows = np.arange(len(samples))
    notes = sorted(Path(str(config.data.source)).glob("*_Fix.txt"))
    patients, of_record = np.unique(
        [re.findall(r"wdb ID: (\S+)", path.read_text()) for path in notes], return_inverse=True
    )
    patient = of_record.ravel()[[int(re.findall(r"\d+", name)[0]) - 1 for name in samples.names(rows)]]
    fold = np.argsort(np.random.default_rng(0).permutation(len(patients))) % FOLDS
    return Windows(data, samples.batch(rows).x, samples.labels("HR"), patient, fold[patient])


def only_these(windows: Windows, known: np.ndarray, config: Config) -> PreparedData:
    """The data of a run that has the windows `known` and no others, not even as its hold-out."""
    whole = windows.data.sites[0].labelled
    chosen, folder = read_selection(whole)[known], Path(whole.path).parent
    chosen, count = replace(chosen, held_out=np.zeros(known.sum(), bool)), int(known.sum())
    site_of = assign_sites(
        windows.patient[known], np.ones(count), np.full(count, np.nan), config.federation, config.seed
    )
    nothing = write_selection(chosen[np.arange(0)], folder)
    shares = [write_selection(chosen[site_of == site], folder) for site in range(config.federation.site_count)]
    sites = [SiteData(name=f"site-{at}", train=own, holdout=nothing, labelled=own) for at, own in enumerate(shares)]
    reference = np.random.default_rng(0).permutation(count)[: config.federation.screening.reference_samples]
    return windows.data.model_copy(
        update={"sites": tuple(sites), "reference": write_selection(chosen[reference], folder)}
    )


def train_with_baselines(config: Config, data: PreparedData) -> tuple[Trained, list[Objective], float]:
    """The run, its untrained objective as drawn and with BatchNorm calibrated, and its CPU-seconds."""
    began = time.process_time()
    trained = train_in_process(config, data)
    seconds = time.process_time() - began
    if trained.history[-1].outcome == "stopped":
        raise SystemExit(f"The run in {trained.folder.path} stopped early.")
    baseline = Candidate(config=config, spec=data.spec, device="cpu", store="", weights=None)
    calibrated = baseline.calibrated_untrained([Samples(site.train) for site in data.sites])
    return trained, [baseline.load(), calibrated or baseline.load()], seconds


@torch.no_grad()
def embed(objective: Objective, name: str, x: torch.Tensor) -> np.ndarray:
    embedder = objective.embedders()[name]
    channels = [objective.embedder().channels.index(channel) for channel in embedder.channels]
    return torch.cat([embedder(part[:, channels])[0] for part in x.split(128)]).double().numpy()


def ridge(features: np.ndarray, windows: Windows, known: np.ndarray) -> np.ndarray:
    """The other windows' heart rates. The penalty is chosen by folds of the known patients."""
    penalties = {"ridge__alpha": np.logspace(-1, 4, 6)}
    model = make_pipeline(StandardScaler(), Ridge())
    search = GridSearchCV(model, penalties, scoring="neg_mean_absolute_error", cv=GroupKFold(FOLDS))
    return search.fit(features[known], windows.heart_rate[known], groups=windows.patient[known]).predict(
        features[~known]
    )


def spectral_peaks(windows: Windows, settings: list[tuple[str, int, int]]) -> np.ndarray:
    """[settings, windows]: the PPG's strongest frequency, in bpm, for each (taper, lowest bpm, highest bpm)."""
    ppg, peaks = windows.x[:, channel_groups(windows.data.spec.channels)["ppg"]].numpy(), []
    for taper, bands in itertools.groupby(settings, key=lambda setting: setting[0]):
        rate = windows.data.spec.rate
        spectra = (signal.periodogram(part, rate, taper, SPECTRUM_LINES) for part in np.array_split(ppg, 32))
        hertz = np.fft.rfftfreq(SPECTRUM_LINES, 1 / rate)
        power = np.concatenate([each[..., hertz < 4].sum(1) for _, each in spectra])
        hertz = hertz[hertz < 4]
        for _, lowest, highest in bands:
            band = (lowest <= 60 * hertz) & (60 * hertz <= highest)
            peaks.append(60 * hertz[band][power[:, band].argmax(1)])
    return np.stack(peaks)


def baselines(windows: Windows) -> dict[str, np.ndarray]:
    peaks = spectral_peaks(windows, TUNED_PEAKS)
    mean, tuned = np.empty((2, len(windows.fold)))
    for known in (windows.fold != fold for fold in np.unique(windows.fold)):
        mean[~known] = windows.heart_rate[known].mean()
        tuned[~known] = peaks[np.abs(peaks - windows.heart_rate)[:, known].mean(1).argmin(), ~known]
    return {"mean": mean, "spectral peak": peaks[TUNED_PEAKS.index(PLAIN_PEAK)], "spectral peak, tuned": tuned}


def run_arm(arm: str, windows: Windows, results: Path) -> tuple[np.ndarray, np.ndarray, float]:
    """Each window's heart rate by its fold's trained encoder and the better untrained one; a run's CPU-seconds."""
    config = load_config(EXAMPLES / "bidmc.yaml", ON_ONE_CORE | ARMS[arm])
    predictions, costs = np.empty((3, len(windows.fold))), []
    for fold in range(FOLDS):
        path, known = results / f"{arm}.{fold}.{windows.data.fingerprint[:8]}.npz", windows.fold != fold
        if not path.exists():
            trained, untrained, seconds = train_with_baselines(config, only_these(windows, known, config))
            objectives = trained.objective, *untrained
            each = [ridge(embed(objective, "ppg", windows.x), windows, known) for objective in objectives]
            np.savez(path, predictions=each, seconds=seconds)
        with np.load(path) as stored:
            predictions[:, ~known] = stored["predictions"]
            costs.append(float(stored["seconds"]))
    untrained = min(predictions[1:], key=lambda baseline: np.abs(baseline - windows.heart_rate).mean())
    return predictions[0], untrained, float(np.mean(costs))


def heart_rate(results: Path, arms: list[str]) -> None:
    windows = read_bidmc(load_config(EXAMPLES / "bidmc.yaml"))
    results.mkdir(parents=True, exist_ok=True)
    print(f"{len(windows.fold)} windows of {len(set(windows.patient))} patients. Mean absolute error, bpm (95%):")

    def show(name: str, predicted: np.ndarray) -> Scores:
        errors = np.abs(predicted - windows.heart_rate)
        scores = Scores.of(windows.patient, errors)
        folds = " ".join(f"{errors[windows.fold == fold].mean():.2f}" for fold in range(FOLDS))
        low, high = scores.interval()
        print(f"{name:32}{scores.mean:6.2f} ({low:.2f} to {high:.2f})  median {np.median(errors):.2f}  folds {folds}")
        return scores

    rivals = {name: show(name, predicted) for name, predicted in baselines(windows).items()}
    del rivals["mean"]
    for arm in arms:
        trained, untrained, seconds = run_arm(arm, windows, results)
        ours, baseline = show(f"{arm}, {seconds:.0f} CPU-s", trained), show("  untrained", untrained)
        for name, theirs in {"untrained": baseline, **rivals}.items():
            gain = paired_gain("mae", False, ours, theirs)
            print(
                f"  gain over {name:22}{gain.gain:+.2f} ({gain.interval[0]:+.2f} to {gain.interval[1]:+.2f})",
                flush=True,
            )
        if arm in ("preset", "cross_lejepa"):
            rivals[arm] = ours


def alarm_scores(features: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Each record's score from models that were not fitted on it, averaged over ten shuffles of the folds."""
    model = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    shuffles = (StratifiedKFold(FOLDS, shuffle=True, random_state=seed) for seed in range(10))
    return np.mean(
        [cross_val_predict(model, features, true, cv=cv, method="predict_proba")[:, 1] for cv in shuffles], 0
    )


def alarms() -> None:
    config = load_config(EXAMPLES / "cinc2015.yaml", ON_ONE_CORE)
    data = prepare_data(config, Workspace.current().cache)
    samples = Samples(data.sites[0].labelled)
    rows = np.arange(len(samples))
    records, first, record = np.unique(samples.names(rows), return_index=True, return_inverse=True)
    true, x = samples.labels(config.verification.target or data.targets[0].name)[first], samples.batch(rows).x
    trained, baselines, seconds = train_with_baselines(config, data)
    print(f"{len(rows)} windows of {len(records)} records, {true.sum():.0f} true; {seconds:.0f} CPU-s. AUROC (95%):")

    def scores(objective: Objective) -> np.ndarray:
        features = embed(objective, "both", x)
        return alarm_scores(np.stack([features[record == at].mean(0) for at in range(len(records))]), true)

    def aurocs(true: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        pair = roc_auc_score(true, ours), roc_auc_score(true, theirs)
        return np.array([*pair, pair[0] - pair[1]])

    columns = (
        true,
        scores(trained.objective),
        max(map(scores, baselines), key=lambda baseline: roc_auc_score(true, baseline)),
    )
    resampled = stats.bootstrap(columns, aurocs, n_resamples=2000, paired=True, method="percentile", rng=0)
    lines = zip(("trained", "untrained", "difference"), aurocs(*columns), *resampled.confidence_interval, strict=True)
    for name, value, low, high in lines:
        print(f"{name:12}{value:6.3f} ({low:.3f} to {high:.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["heart-rate", "alarms"])
    parser.add_argument("--results", type=Path, default=Path("build/signals"))
    parser.add_argument("--only", action="append", choices=ARMS, metavar="ARM")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.study == "alarms":
        alarms()
    else:
        heart_rate(arguments.results, arguments.only or list(ARMS))


if __name__ == "__main__":
    main()
