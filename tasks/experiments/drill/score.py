"""How well the diagnosis did over a drill: the counts, their table, and the MLflow run that holds them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

import numpy as np
from matplotlib.figure import Figure

from jepaflow.configs.section import Value
from jepaflow.configs.support.files import strict_json
from jepaflow.tasks.experiments.drill.cases import HEALTHY, Pair
from jepaflow.tasks.tracking.client import log_new_run, mlflow_client

# A fixed run may end this far under its healthy control's held-out accuracy: about twice the spread between seeds.
CURE_MARGIN = 0.05
COLUMNS = ("fault", "named first", "delay, steps", "cured", "taken for")
EXPERIMENT = "drill"


class Tally(Value):
    """`fixes` counts the runs whose first finding came with a config change. `delay` is the median, in steps."""

    runs: int
    right: int
    delay: float | None
    fixes: int
    cured: int


class Score(Value):
    """`confusion[truth][verdict]` counts runs. `false_alarms` are healthy runs with a warning or worse."""

    format: int = 1
    faulty: Tally
    healthy_runs: int
    false_alarms: int
    by_fault: dict[str, Tally]
    confusion: dict[str, dict[str, int]]

    def metrics(self) -> dict[str, float]:
        faulty = self.faulty
        rates = {
            "right_cause_first": faulty.right / faulty.runs,
            "false_alarm_rate": self.false_alarms / self.healthy_runs,
            "cure_rate": faulty.cured / faulty.fixes if faulty.fixes else None,
            "median_delay": faulty.delay,
        }
        return {name: rate for name, rate in rates.items() if rate is not None}


def cured(pair: Pair) -> bool:
    """With the fix, the run draws no warning, and is about as accurate as the run that never had the fault."""
    mended = pair.mended
    return mended is not None and mended.verdict == HEALTHY and mended.accuracy >= pair.healthy.accuracy - CURE_MARGIN


def _tally(pairs: Sequence[Pair]) -> Tally:
    right = [pair.faulty for pair in pairs if pair.faulty.verdict == pair.faulty.case.truth]
    delays = [result.delay for result in right if result.delay is not None]
    return Tally(
        runs=len(pairs),
        right=len(right),
        delay=median(delays) if delays else None,
        fixes=sum(pair.mended is not None for pair in pairs),
        cured=sum(map(cured, pairs)),
    )


def score(pairs: Sequence[Pair]) -> Score:
    by_fault: dict[str, list[Pair]] = defaultdict(list)
    for pair in pairs:
        by_fault[pair.faulty.case.truth].append(pair)
    confusion = {fault: Counter(pair.faulty.verdict for pair in some) for fault, some in by_fault.items()}
    confusion[HEALTHY] = Counter(pair.healthy.verdict for pair in pairs)
    return Score(
        faulty=_tally(pairs),
        healthy_runs=len(pairs),
        false_alarms=len(pairs) - confusion[HEALTHY][HEALTHY],
        by_fault={fault: _tally(some) for fault, some in by_fault.items()},
        confusion={truth: dict(verdicts) for truth, verdicts in confusion.items()},
    )


def score_rows(score: Score) -> list[tuple[str, ...]]:
    return [
        (
            fault,
            f"{tally.right}/{tally.runs}",
            "" if tally.delay is None else f"{tally.delay:g}",
            f"{tally.cured}/{tally.fixes}" if tally.fixes else "",
            ", ".join(verdict for verdict in score.confusion.get(fault, ()) if verdict != fault),
        )
        for fault, tally in [*score.by_fault.items(), ("all", score.faulty)]
    ]


def false_alarms(score: Score) -> str:
    return f"Healthy runs with a warning: {score.false_alarms}/{score.healthy_runs}"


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
