"""How well the diagnoser did over a drill."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

from jepaflow.configs.section import Value
from jepaflow.tasks.experiments.drill.case import HEALTHY, Pair

# A mended run may end this far under its healthy twin's held-out accuracy: about twice the spread between seeds.
CURE_MARGIN = 0.05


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
    delays = [trial.delay for trial in right if trial.delay is not None]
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
