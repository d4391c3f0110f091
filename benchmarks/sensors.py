"""What the preset `signals` learns on four public data sets, beside its untrained self, with folds by subject.

    python benchmarks/sensors.py STUDY [--folds 0 1 2 3] [--seeds 0 1 2] [--set KEY=VALUE]... [--results FOLDER]

A fold's subjects are used neither for its pretraining nor for its probe. The preset was tried on folds 1 to 3, so only
fold 0 is unseen. Each run's result is kept in FOLDER as it ends, and is not computed again.

`wrist-ppg` is also fine-tuned, on all labels and on those of six recordings, beside training from scratch on those.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from harness import Trained, finetune_in_process
from signals import EXAMPLES, ON_ONE_CORE, Windows, baselines, embed, only_these, train_with_baselines
from sklearn.metrics import mean_absolute_error, recall_score, roc_auc_score
from sklearn.model_selection import GroupKFold

from jepaflow.configs.loading import load_config
from jepaflow.configs.schema import Config
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.objectives.base import Objective
from jepaflow.models.objectives.registry import build_objective
from jepaflow.models.objectives.supervised import LabelSpec, Supervised
from jepaflow.tasks.data.cache.hashing import name_of
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.head import VARIANCE_FLOOR
from jepaflow.tasks.training.assembly import Seeds, assemble
from jepaflow.tasks.training.labelled import LabelledSamples
from jepaflow.tasks.training.loop import train

FOLDS = 4
PENALTIES = np.logspace(-3, 1, 5)
RESAMPLES = 500
FEW_SUBJECTS, STEPS_ON_ALL, STEPS_ON_FEW = 6, 800, 400
METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "mean absolute error": lambda true, scores: mean_absolute_error(true, scores[:, 0]),
    "AUROC": lambda true, scores: roc_auc_score(true, scores[:, 1]),
    "balanced accuracy": lambda true, scores: recall_score(
        true, scores.argmax(1), labels=np.unique(true), average="macro"
    ),
}


@dataclass(frozen=True)
class Study:
    """`by_record` scores a record by the mean of its windows' scores."""

    metric: str
    by_record: bool = False
    finetuned: bool = False
    changes: dict[str, object] = field(default_factory=dict)


STUDIES = {
    "wrist-ppg": Study("mean absolute error", finetuned=True),
    "alarms": Study("AUROC", by_record=True),
    "ludb": Study("balanced accuracy", by_record=True),
    "bidmc": Study("mean absolute error", changes={"data.signals.channels": {"ppg": "PLETH"}}),
}


def config_of(name: str, changes: list[str], seed: int) -> Config:
    data = load_config(EXAMPLES / f"{name}.yaml").data
    where = {f"data.{key}": value for key, value in data.model_dump(include={"source", "labels", "group"}).items()}
    base, own = ("signals", where) if name == "bidmc" else (EXAMPLES / f"{name}.yaml", {})
    return load_config(base, [*(own | ON_ONE_CORE | STUDIES[name].changes | {"seed": seed}).items(), *changes])


def read(config: Config) -> tuple[Windows, Samples]:
    data = prepare_data(config, Workspace.current().cache)
    samples = Samples(data.sites[0].labelled)
    subjects, subject = np.unique(samples.groups, return_inverse=True)
    fold = np.argsort(np.random.default_rng(0).permutation(len(subjects))) % FOLDS
    x = samples.batch(np.arange(len(samples))).x
    return Windows(data, x, samples.labels(data.targets[0].name), subject, fold[subject]), samples


def probe(features: np.ndarray, labels: np.ndarray, classes: int, subject: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Ridge scores [windows, classes or 1], with equal weight for each class. Known subjects choose the penalty."""
    known = np.flatnonzero(known & ~np.isnan(labels))
    variance = features[known].var(0)
    features = (features - features[known].mean(0)) / np.sqrt(variance + VARIANCE_FLOOR * variance.mean())
    wanted = (labels[:, None] == np.arange(classes)).astype(float) if classes else labels[:, None]
    weights = wanted @ (1 / wanted[known].sum(0).clip(1)) if classes else np.ones(len(labels))

    def fitted(rows: np.ndarray, penalties: np.ndarray) -> list[np.ndarray]:
        centre, mean = (np.average(each[rows], 0, weights[rows]) for each in (features, wanted))
        weighted = (features[rows] - centre).T * weights[rows] / weights[rows].sum()
        gram, products = weighted @ (features[rows] - centre), weighted @ (wanted[rows] - mean)
        solved = (np.linalg.solve(gram + penalty * np.eye(len(gram)), products) for penalty in penalties)
        return [(features - centre) @ each + mean for each in solved]

    errors = [
        [weights[known[rest]] @ np.square(each - wanted)[known[rest]].sum(1) for each in fitted(known[fit], PENALTIES)]
        for fit, rest in GroupKFold(3).split(known, groups=subject[known])
    ]
    return fitted(known, PENALTIES[[np.sum(errors, 0).argmin()]])[0]


def with_labels(
    pretrained: Trained, windows: Windows, known: np.ndarray
) -> Iterator[tuple[str, Objective, np.ndarray]]:
    """Each arm's name, its encoder, and the windows whose labels it may use."""
    config = pretrained.run.config
    subjects = np.random.default_rng(config.seed).permutation(np.unique(windows.patient[known]))
    few = np.isin(windows.patient, subjects[:FEW_SUBJECTS])
    six = only_these(windows, few, config)
    yield "fine-tuned", finetune_in_process(pretrained, pretrained.run.data, STEPS_ON_ALL), known
    yield "six: frozen", pretrained.objective, few
    yield "six: fine-tuned", finetune_in_process(pretrained, six, STEPS_ON_FEW), few
    yield "six: from scratch", from_scratch(config, six, config.train.steps + STEPS_ON_FEW), few


def from_scratch(config: Config, data: PreparedData, steps: int) -> Objective:
    """Fine-tuning's loss and views on random weights. The head starts at the mean, and BatchNorm learns too."""
    site, target = data.sites[0], data.targets[0].name
    values = Samples(site.labelled).labels(target)
    label = LabelSpec(target=target, classes=0, unit=float(np.nanstd(values)) / 3)
    objective = Supervised(build_objective(config, data.spec), [label], config.views)
    torch.nn.init.constant_(objective.heads[0].bias, np.nanmean(values) / label.unit)
    samples = LabelledSamples(site, [label], held_out=False)
    training = assemble(config, objective, data.spec, samples, steps, Seeds(config.seed, config.seed))
    with mock.patch.object(Supervised, "train", torch.nn.Module.train):
        for _ in train(training, range(steps)):
            pass
    return objective


def run(name: str, config: Config, windows: Windows, samples: Samples, fold: int, results: Path) -> dict:
    """Every window's scores by "arm/target", and the run's CPU-seconds."""
    path = results / f"{name}.{fold}.{name_of(config.model_dump_json(), windows.data.fingerprint)[:12]}.npz"
    if not path.exists():
        known, scores = windows.fold != fold, {}
        trained, (drawn, calibrated), seconds = train_with_baselines(config, only_these(windows, known, config))
        objectives = {"frozen": trained.objective, "untrained": drawn, "untrained, calibrated": calibrated}
        arms = [(arm, objective, known) for arm, objective in objectives.items()]
        for arm, objective, fitted in [
            *arms,
            *(with_labels(trained, windows, known) if STUDIES[name].finetuned else ()),
        ]:
            features = embed(objective.eval(), "all", windows.x)
            for target in windows.data.targets:
                labels = samples.labels(target.name)
                scores[f"{arm}/{target.name}"] = probe(features, labels, len(target.classes), windows.patient, fitted)
        np.savez(path, seconds=seconds, **scores)
    return dict(np.load(path))


def report(study: Study, scores: dict[str, np.ndarray], labels: np.ndarray, subject: np.ndarray) -> None:
    """`scores` are [seeds, windows, K]. Intervals are 95%, from a bootstrap over subjects of the mean over seeds."""
    members = [np.flatnonzero(subject == each) for each in np.unique(subject)]
    if study.by_record:
        scores = {arm: np.stack([each[:, rows].mean(1) for rows in members], 1) for arm, each in scores.items()}
        labels, members = labels[[rows[0] for rows in members]], list(np.arange(len(members))[:, None])
    draws = np.random.default_rng(0).integers(len(members), size=(RESAMPLES, len(members)))
    resamples = [np.arange(len(labels)), *(np.concatenate([members[at] for at in draw]) for draw in draws)]
    values = {
        arm: np.array([[METRICS[study.metric](labels[rows], seed[rows]) for seed in each] for rows in resamples])
        for arm, each in scores.items()
    }
    for arm, value in values.items():
        ours = "six: fine-tuned" if arm.startswith("six") else "frozen"
        mean, gap = value.mean(1), (values[ours].mean(1) - value.mean(1))
        (low, high), (least, most) = (np.quantile(each[1:], (0.025, 0.975)) for each in (mean, gap))
        versus = f"  {ours} minus this {gap[0]:+.3f} ({least:+.3f} to {most:+.3f})" * (arm != ours)
        print(f"  {arm:32}{mean[0]:7.3f} ({low:.3f} to {high:.3f})  seeds {np.round(value[0], 3)}{versus}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--folds", type=int, nargs="+", choices=range(FOLDS), default=range(FOLDS))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--results", type=Path, default=Path("build/sensors"))
    given = parser.parse_args()
    torch.set_num_threads(1)
    given.results.mkdir(parents=True, exist_ok=True)
    study, configs = STUDIES[given.study], [config_of(given.study, given.set, seed) for seed in given.seeds]
    windows, samples = read(configs[0])
    runs = [
        {fold: run(given.study, each, windows, samples, fold, given.results) for fold in given.folds}
        for each in configs
    ]
    seconds = np.mean([one.pop("seconds") for folds in runs for one in folds.values()])
    for target in windows.data.targets:
        labels = samples.labels(target.name)
        tested = np.flatnonzero(np.isin(windows.fold, given.folds) & ~np.isnan(labels))
        scores = {
            key.partition("/")[0]: np.array([[folds[windows.fold[row]][key][row] for row in tested] for folds in runs])
            for key in runs[0][given.folds[0]]
            if key.partition("/")[2] == target.name
        }
        if not target.classes:
            scores |= {arm: values[None, tested, None] for arm, values in baselines(windows).items()}
        subjects = len(set(windows.patient[tested]))
        print(f"{target.name}: {study.metric} on {subjects} subjects; {seconds:.0f} CPU-seconds a run")
        report(study, scores, labels[tested], windows.patient[tested])


if __name__ == "__main__":
    main()
