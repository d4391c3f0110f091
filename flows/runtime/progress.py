"""What a person sees while the rounds go by, on stderr."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from jepaflow.configs.support.own_code import short_name
from jepaflow.configs.support.text import counted, printable
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.journal import RoundRecord

LINES_IN_A_LOG = 10


def describe_plan(run: Run) -> list[str]:
    config, environment = run.config, run.environment
    objective, encoder = short_name(config.model.objective), short_name(config.model.encoder)
    threads = counted(environment.threads, "thread")
    each = f"{environment.ranks} ranks of {threads}" if environment.ranks > 1 else threads
    where = {
        "remote": f"at remote sites (with {each})",
        "ray": f"on Ray, on {environment.device} (with {each})",
    }.get(
        config.runner.kind, f"on {environment.device} in {environment.precision} ({run.workers} at once, with {each})"
    )
    rounds = f"{counted(config.federation.rounds, 'round')} × {counted(run.sites_a_round, 'site')}"
    if run.labels:
        return [f"Fine-tuning: {rounds} × {counted(run.local_steps, 'step')}, {run.parameters:,} parameters."]
    then = f" Then {counted(config.finetune.steps, 'step')} of fine-tuning on the labels." * bool(config.finetune.steps)
    return [
        *map(printable, run.data.notes),
        f"Model: {objective} on a {encoder}, {run.parameters:,} parameters."
        if objective != "adapt"
        else f"Model: a closed-form adapter, and {run.parameters:,} parameters that train.",
        f"Training: {rounds} × {counted(run.local_steps, 'step')}, {where}.{then}",
    ]


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class RoundProgress:
    """One live line on a terminal; in a log, about ten lines in all."""

    def __init__(self, run: Run, start: RoundRecord) -> None:
        self._run, self._start, self._began = run, start.round, time.monotonic()
        self._rounds = run.config.federation.rounds
        self._rank: float | None = None
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (BarColumn(20), TextColumn("{task.description}", markup=False))
        self._bar = Progress(*columns, console=self._console, auto_refresh=False, redirect_stdout=False)
        self._line = self._bar.add_task(f"round {start.round}/{self._rounds}", total=self._rounds)

    def __enter__(self) -> Self:
        resumed = [f"Resuming after round {self._start}."] if self._start else []
        self._console.print("\n".join([*describe_plan(self._run), *resumed]), style="dim")
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()
        if error is None:
            self._console.print("Evaluating on the held-out data…", style="dim")

    def show(self, record: RoundRecord) -> None:
        if record.round == self._start:
            return
        left = (time.monotonic() - self._began) / (record.round - self._start) * (self._rounds - record.round)
        rejected = sum(not entry.accepted for entry in record.entries)
        self._rank = record.metrics.get("effective_rank", self._rank)  # a short round may not have measured it
        parts = [
            f"round {record.round}/{self._rounds}",
            f"loss {record.metrics['loss']:.4f}" if "loss" in record.metrics else "",
            "" if self._rank is None else f"rank {self._rank:.1f}",
            f"{rejected} rejected" if rejected else "",
            f"{duration(left)} left" if record.outcome == "applied" else record.outcome.replace("_", " "),
        ]
        text = "  ".join(filter(None, parts))
        if self._console.is_terminal:
            self._bar.update(self._line, completed=record.round, description=text, refresh=True)
        elif record.round % -(-self._rounds // LINES_IN_A_LOG) == 0 or record.outcome != "applied":
            self._console.print(text)
