"""What a run would do, without doing it."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from jepaflow.configs.schema import Config
from jepaflow.configs.support.workspace import Workspace
from jepaflow.flows.runtime.executors.registry import executor_for
from jepaflow.flows.runtime.launch import check_startable
from jepaflow.flows.runtime.progress import describe_plan, duration
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.adapt import Adapt
from jepaflow.models.objectives.distill import Distill
from jepaflow.tasks.data.cache.selections import read_selection, write_selection
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.registry.initial_weights import resolve_init
from jepaflow.tasks.registry.opening import plan_from
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.preparation import prepare_run, stays_at_sites
from jepaflow.tasks.training.assembly import Seeds, assemble
from jepaflow.tasks.training.loop import train

WARM_UP_STEPS = 2
TIMED_STEPS = 10
MAX_TIMING_SECONDS = 3.0
# Measured with the presets on two cores: start-up, evaluation and registration; and what a round costs besides steps.
FIXED_SECONDS = 15
ROUND_SECONDS = 0.5
# And with DINOv2-small: storing it, fitting the adapter and exporting it.
FROZEN_SECONDS = 40
# A held-out image, its view, and the four versions of it that neighbour agreement takes.
EVALUATION_PASSES = 6
TIMED_SAMPLES = 32


def preview(config: Config) -> dict[str, Any]:
    """Fills the data cache, which the run then reuses, and times a few steps. No run is recorded."""
    check_startable(config)
    init = resolve_init(config)
    run, _ = plan_from(init, _prepared(init.config, init.spec))
    data = run.data
    expected = _expected_seconds(run) if data.readable else None
    return {
        "dry_run": True,
        "input": data.spec.model_dump(),
        "cache_bytes": data.cache_bytes,
        "labels": [target.model_dump() for target in data.targets],
        "sites": [
            {"name": site.name, "samples": site.train.count, "held_out": site.holdout.count} for site in data.sites
        ],
        "parameters": run.parameters,
        "expected_seconds": expected,
        "notes": [
            *describe_plan(run),
            f"Cache: {data.cache_bytes / 1e6:,.1f} MB.",
            f"Expected time: about {duration(expected)}." if expected else "The time depends on the sites' machines.",
        ],
    }


def _prepared(config: Config, spec: InputSpec | None = None) -> PreparedData:
    if not stays_at_sites(config):
        return prepare_data(config, Workspace.current().cache, spec=spec)
    with executor_for(config) as executor:
        return prepare_run(config, executor, spec=spec)


def _expected_seconds(run: Run) -> int:
    sites_a_worker = -(-run.sites_a_round // run.workers)
    a_round = ROUND_SECONDS + sites_a_worker * run.local_steps * _time_a_step(run)
    return round(FIXED_SECONDS + _frozen_seconds(run) + run.config.federation.rounds * a_round)


def _frozen_seconds(run: Run) -> float:
    """For the passes through the frozen model whose outputs are not in the cache yet."""
    objective, sites = run.untrained(), run.data.sites
    if not isinstance(objective, Adapt | Distill):
        return 0.0
    frozen = objective.encoder.frozen if isinstance(objective, Adapt) else objective.teacher
    passes = sum(objective.uncached_passes(Samples(site.train).ids) for site in sites)
    if not passes:
        return FROZEN_SECONDS
    held_out = sum(site.holdout.count for site in sites)
    evaluated = min(held_out, run.config.spectral.max_samples) * EVALUATION_PASSES
    passes += evaluated if isinstance(objective, Adapt) else held_out
    torch.set_num_threads(run.environment.threads)
    return FROZEN_SECONDS + passes / run.workers / frozen.samples_a_second(torch.device(run.environment.device))


def _time_a_step(run: Run) -> float:
    torch.set_num_threads(run.environment.threads)
    selection = max((site.train for site in run.data.sites), key=lambda selection: selection.count)
    if run.config.model.frozen:  # or every sample would be passed through it first
        selection = write_selection(
            read_selection(selection)[np.arange(min(TIMED_SAMPLES, selection.count))], Path(selection.path).parent
        )
    samples = Samples(selection)
    objective, steps = run.untrained().to(run.environment.device), WARM_UP_STEPS + TIMED_STEPS
    total_steps, precision = max(steps, run.config.federation.rounds * run.local_steps), run.environment.precision
    training = assemble(run.config, objective, run.data.spec, samples, total_steps, Seeds(), precision=precision)
    times = []
    for step in train(replace(training, learning_rate=lambda step: 0.0), range(steps)):
        step.outcome.loss.item()  # waits for the device
        times.append(time.perf_counter())
        if len(times) > WARM_UP_STEPS and times[-1] - times[0] > MAX_TIMING_SECONDS:
            break
    return (times[-1] - times[WARM_UP_STEPS - 1]) / (len(times) - WARM_UP_STEPS)
