"""A drill's options, checked before anything starts."""

from collections.abc import Sequence

from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.experiments.drill.plan import FAULTS
from jepaflow.tasks.experiments.drill.splits import check_sources

MAX_RUNS = 10_000


def checked_options(runs: int | None, data: Sequence[str] | None) -> tuple[int, list[str]]:
    if runs is not None and not 1 <= runs <= MAX_RUNS:
        raise InputError(f"--runs: {runs} is out of range. Give 1 to {MAX_RUNS}.")
    sources = list(data or ["digits"])
    check_sources(sources)
    return runs or len(FAULTS), sources
