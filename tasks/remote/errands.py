"""The coordinator's side of each job: what of its request a site is told, and what is made of the answer."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.workspace import RunFolder
from jepaflow.tasks.data.at_site import PrepareRequest
from jepaflow.tasks.data.wording import printable
from jepaflow.tasks.federation.checks.admission import MOST_BYTES_FACTOR
from jepaflow.tasks.federation.messages import SiteReply, SiteRequest, Verdict
from jepaflow.tasks.federation.placement import SiteFailure
from jepaflow.tasks.federation.run import load_run
from jepaflow.tasks.remote.letters import Answer, Compare, Job, Measure, Prepare, Train
from jepaflow.tasks.remote.settings import settings_of
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.verification.probe_sums import ScoreRequest
from jepaflow.tasks.verification.site import ComparisonRequest, EvaluationRequest, Sums

# A site cannot fill the coordinator's disk: this admits the moments of 4,096 features for several labels.
MOST_SUMS_BYTES = 2 << 30
SPARE_BYTES = 1 << 20

Part = TypeVar("Part")


@dataclass(frozen=True)
class Errand:
    """`tensors` gives the store of each ref that the site needs. `receive` takes the answer and its store."""

    work: Job
    tensors: dict[str, str]
    receive: Callable[[Answer, Store], Value]


def errand_for(job: str, request: Any) -> Errand:
    if job in ("evaluate", "probe", "score"):
        return _measure(request, job)
    errands: dict[str, Callable[[Any], Errand]] = {"prepare": _prepare, "train": _train, "compare": _compare}
    return errands[job](request)


def _prepare(request: PrepareRequest) -> Errand:
    def receive(answer: Answer, _: Store) -> Value:
        prepared = _expected(answer.prepared)
        return prepared.model_copy(update={"site": prepared.site.model_copy(update={"name": request.site})})

    settings = settings_of(Config(seed=request.seed, data=request.data))
    asked = request.model_dump(include={"spec", "rule", "targets", "unattended"})
    return Errand(Prepare(settings=settings, **asked), {}, receive)


def _train(request: SiteRequest) -> Errand:
    folder = RunFolder(Path(request.run_folder))
    run, store = load_run(folder), Store(str(folder.store))

    def receive(answer: Answer, sent: Store) -> Value:
        trained, trace = _expected(answer.trained), folder.trace(request.site, request.round)
        if trained.update:
            shards = 1 + run.config.sharding.parity
            most = MOST_BYTES_FACTOR * shards * store.manifest(request.weights).data_bytes + SPARE_BYTES
            sent.copy(trained.update, store, most)
        trace.parent.mkdir(parents=True, exist_ok=True)
        trained.trace.save(trace)
        failure = trained.failure and Verdict(reason="error", evidence=printable(trained.failure.evidence))
        told = trained.model_dump(include={"update", "state", "metrics", "seconds"})
        return SiteReply(site=request.site, attempt=request.attempt, failure=failure, **told)

    work = Train(
        settings=settings_of(run.config),
        spec=run.data.spec,
        data=run.data.sites[request.site].train.path,
        threads=run.environment.threads,
        run=folder.id,
        steps=run.local_steps,
        **request.model_dump(include={"site", "round", "attempt", "weights", "state"}),
    )
    return Errand(work, {request.weights: store.url}, receive)


def _measure(request: EvaluationRequest, job: Any = "evaluate") -> Errand:
    def receive(answer: Answer, sent: Store) -> Value:
        sent.copy(ref := _expected(answer.sums), Store(request.scratch), MOST_SUMS_BYTES)
        return Sums(site=request.site.name, ref=ref)

    candidate, readouts = request.candidate, request.readouts if isinstance(request, ScoreRequest) else None
    work = Measure(
        job=job,
        settings=settings_of(candidate.config),
        spec=candidate.spec,
        data=request.site.train.path,
        threads=request.threads,
        weights=candidate.weights,
        samples=request.samples,
        targets=tuple(target.name for target in request.targets),
        readouts=readouts,
    )
    tensors = ((candidate.weights, candidate.store), (readouts, request.scratch))
    return Errand(work, {ref: store for ref, store in tensors if ref}, receive)


def _compare(request: ComparisonRequest) -> Errand:
    ours, theirs = _measure(request.ours), _measure(request.theirs)
    work = Compare.model_validate({"ours": ours.work, "theirs": theirs.work})
    return Errand(work, ours.tensors | theirs.tensors, ours.receive)


def _expected(part: Part | None) -> Part:
    if part is None:
        raise SiteFailure("malformed", "it answered another kind of order")
    return part
