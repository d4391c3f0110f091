"""What a run on a frozen model does before its rounds: sites cache features, and the adapter is fitted from sums."""

import torch

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.retries import busy
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.frozen.store import frozen_description
from jepaflow.models.objectives.adapt import Adapt
from jepaflow.models.objectives.distill import Teacher
from jepaflow.models.statistics.moments import Moments
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, EvaluationRequest, Sums
from jepaflow.tasks.evaluation.totals import ask_for_sums
from jepaflow.tasks.run.description import Run, save_initial_weights
from jepaflow.tasks.run.executor import Executor, TooFewAnswers, quorum_for
from jepaflow.tasks.run.jobs import Heartbeat
from jepaflow.tasks.run.journal import read_journal
from jepaflow.tasks.run.preparation import prepare_run
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.training.device import device_here, keep_freed_memory

BATCH_SIZE = 256


def prepare_frozen(folder: RunFolder, run: Run, executor: Executor) -> None:
    """A warm start keeps its adapter, since its network was trained on that one's outputs."""
    try:
        if run.config.model.objective == "distill":
            _cache_targets(folder, run, executor)
        elif run.config.model.objective == "adapt" and not run.starting_point and not read_journal(folder):
            _fit_adapter(folder, run, executor)
    except TooFewAnswers as error:
        if all(failure.reason == "refused" for failure in error.failures.values()):
            raise InputError(f"{error}") from None
        raise


def features_at_site(request: EvaluationRequest, heartbeat: Heartbeat) -> Sums:
    torch.set_num_threads(request.threads)
    keep_freed_memory()
    config, site, sums = request.candidate.config, request.site, {}
    if config.model.objective == "distill":
        teacher = Teacher(str(config.model.frozen))
        for selection in (site.train, site.holdout, site.labelled):
            for batch in Samples(selection).batches(BATCH_SIZE):
                teacher.cache(batch.to(device_here(request.candidate.device)))
                heartbeat()
    else:
        objective = request.candidate.load()
        assert isinstance(objective, Adapt)
        with busy():
            total, differences = objective.closed_form_sums(Samples(site.train))
        sums = total.tensors("total") | differences.tensors("differences")
    return Sums(site=site.name, ref=Store(request.scratch).put(sums, SCRATCH_LAYOUT))


def _cache_targets(folder: RunFolder, run: Run, executor: Executor) -> None:
    """The same samples are prepared once more, as the teacher takes them. They keep their ids."""
    spec = frozen_description(str(run.config.model.frozen)).spec
    _ask(folder, run, prepare_run(run.config, executor, spec=spec, rule=run.data.holdout_rule), None, executor)


def _fit_adapter(folder: RunFolder, run: Run, executor: Executor) -> None:
    objective, store = run.untrained(), Store(str(folder.scratch))
    assert isinstance(objective, Adapt)
    adapter = objective.encoder.adapter
    for _ in range(adapter.PASSES):
        pooled: list[Moments] = []
        for reply in _ask(folder, run, run.data, store.put(objective.weights(), SCRATCH_LAYOUT), executor):
            tensors = store.get(reply.ref).tensors
            store.remove(reply.ref)
            parts = [Moments.from_tensors(tensors, name) for name in ("total", "differences")]
            if not all(part.is_finite() for part in parts):
                raise InputError(
                    f"{reply.site or 'a site'}: its images' frozen features are not finite. Check its data."
                )
            pooled = [one + other for one, other in zip(pooled, parts, strict=True)] if pooled else parts
        adapter.fit(*pooled)
    save_initial_weights(folder, objective.weights())


def _ask(folder: RunFolder, run: Run, data: PreparedData, weights: str | None, executor: Executor) -> list[Sums]:
    scratch, environment = str(folder.scratch), run.environment
    model = Candidate(config=run.config, spec=data.spec, device=environment.device, store=scratch, weights=weights)
    requests = {
        site.name: EvaluationRequest(
            candidate=model, site=site, samples=site.train.count, threads=environment.threads, scratch=scratch
        )
        for site in data.sites
        if site.train.count
    }
    return ask_for_sums(executor, "cache_features", requests, quorum_for(run.config, data))
