"""A drill's results, as one MLflow run."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from jepaflow.configs.support.files import strict_json
from jepaflow.tasks.experiments.drill.case import Pair
from jepaflow.tasks.experiments.drill.score import Score
from jepaflow.tasks.tracking.client import log_new_run, mlflow_client

EXPERIMENT = "drill"


def log_drill(score: Score, pairs: Sequence[Pair], settings: Mapping[str, object]) -> str:
    """Returns the MLflow run's id."""
    values = score.metrics()
    for fault, tally in score.by_fault.items():
        values[f"right/{fault}"] = tally.right / tally.runs
        values |= {} if tally.delay is None else {f"delay/{fault}": tally.delay}
        values |= {f"cured/{fault}": tally.cured / tally.fixes} if tally.fixes else {}
    client, run_id = mlflow_client(), log_new_run(EXPERIMENT, values, settings)
    client.log_text(run_id, score.model_dump_json(indent=1), "score.json")
    client.log_text(run_id, strict_json({"format": 1, "pairs": [pair.model_dump() for pair in pairs]}), "trials.json")
    client.log_figure(run_id, confusion_matrix(score), "confusion.png")
    client.set_terminated(run_id)
    return run_id


def confusion_matrix(score: Score) -> Figure:
    truths = list(score.confusion)
    verdicts = list(dict.fromkeys([*truths, *(verdict for row in score.confusion.values() for verdict in row)]))
    counts = np.array([[score.confusion[truth].get(verdict, 0) for verdict in verdicts] for truth in truths])
    shares = counts / counts.sum(1, keepdims=True)
    figure = Figure((8, 7.5), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, "Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(verdicts)), verdicts, rotation=60, ha="right", fontsize=8)
    axes.set_yticks(range(len(truths)), truths, fontsize=8)
    axes.set(xlabel="first cause named", ylabel="fault injected")
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
    return figure
