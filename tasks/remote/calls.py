"""The coordinator's side of each job: what of its request a site is told, and what is made of the response."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.support.text import printable
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.frozen.store import frozen_bytes, frozen_needed
from jepaflow.tasks.data.at_site import PrepareRequest
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, ComparisonRequest, EvaluationRequest, Sums
from jepaflow.tasks.evaluation.site_scores import Delivered, DeliveryRequest
from jepaflow.tasks.federation.screening.admission import MAX_BYTES_FACTOR
from jepaflow.tasks.remote.protocol import FROZEN_FILE, Compare, Deliver, Job, Measure, Prepare, Response, Train
from jepaflow.tasks.remote.settings import settings_of
from jepaflow.tasks.run.description import load_run
from jepaflow.tasks.run.executor import SiteFailure
from jepaflow.tasks.run.jobs import JOBS, Kind
from jepaflow.tasks.run.journal import SiteReply, SiteRequest, Verdict
from jepaflow.tasks.sharding.store import Store

# A site cannot fill the coordinator's disk: this admits the moments of 4,096 features for several labels.
MAX_SUMS_BYTES = 2 << 30
SPARE_BYTES = 1 << 20

Part = TypeVar("Part")
Fetch = Callable[[str, Store, int], None]  # brings a ref that the site sent into a store, up to so many bytes
_SHARING = threading.Lock()
_refs: dict[str, str] = {}


@dataclass(frozen=True)
class RemoteCall:
    """`tensors` gives the store of each ref that the site needs. `receive` makes the reply of a response."""

    work: Job
    tensors: dict[str, str]
    receive: Callable[[Response, Fetch], Value]


def remote_call(job: str, request: Any) -> RemoteCall:
    return _CALLS[JOBS[job].kind](job, request)


def _prepare(job: str, request: PrepareRequest) -> RemoteCall:
    def receive(response: Response, _: Fetch) -> Value:
        prepared = _expected(response.prepared)
        return prepared.model_copy(
            update={"site": prepared.site.model_copy(update={"name": request.site}), "own": None}
        )

    settings = settings_of(Config(seed=request.seed, data=request.data))
    asked = request.model_dump(include={"spec", "rule", "targets", "unattended"})
    return RemoteCall(Prepare(settings=settings, **asked), {}, receive)


def _train(job: str, request: SiteRequest) -> RemoteCall:
    folder = RunFolder(Path(request.run_folder))
    run, store = load_run(folder), Store(str(folder.store))

    def receive(response: Response, fetch: Fetch) -> Value:
        trained, trace = _expected(response.trained), folder.trace(request.site, request.round)
        if trained.update:
            shards = 1 + run.config.sharding.parity
            most = MAX_BYTES_FACTOR * shards * store.manifest(request.weights).data_bytes + SPARE_BYTES
            fetch(trained.update, store, most)
        if trained.trace:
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
        labels=run.labels,
        frozen=(frozen := _shared_frozen(run.config, str(folder.scratch))),
        **request.model_dump(include={"site", "round", "attempt", "weights", "state"}),
    )
    return RemoteCall(work, {request.weights: store.url} | dict.fromkeys(frozen.values(), str(folder.scratch)), receive)


def _measure(job: str, request: EvaluationRequest) -> RemoteCall:
    def receive(response: Response, fetch: Fetch) -> Value:
        fetch(ref := _expected(response.sums), Store(request.scratch), MAX_SUMS_BYTES)
        return Sums(site=request.site.name, ref=ref)

    candidate, readouts = request.candidate, request.readouts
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
        frozen=_shared_frozen(candidate.config, request.scratch),
    )
    tensors = (
        (candidate.weights, candidate.store),
        *((ref, request.scratch) for ref in (readouts, *work.frozen.values())),
    )
    return RemoteCall(work, {ref: store for ref, store in tensors if ref}, receive)


def _compare(job: str, request: ComparisonRequest) -> RemoteCall:
    ours, theirs = _measure("evaluate", request.ours), _measure("evaluate", request.theirs)
    work = Compare.model_validate({"ours": ours.work, "theirs": theirs.work})
    return RemoteCall(work, ours.tensors | theirs.tensors, ours.receive)


def _deliver(job: str, request: DeliveryRequest) -> RemoteCall:
    measure = _measure("evaluate", request)
    work = Deliver.model_validate(dict(measure.work) | {"job": job, "announcement": request.announcement})
    return RemoteCall(work, measure.tensors, lambda response, _: Delivered(scores=_expected(response.delivered)))


def _shared_frozen(config: Config, scratch: str) -> dict[str, str]:
    """Every request names the frozen models that it needs, and a site fetches those that it does not have yet."""
    store = Store(scratch)
    with _SHARING:
        for digest in frozen_needed(config.model.frozen):
            if digest not in _refs or not store.exists(_refs[digest]):
                file = torch.frombuffer(bytearray(frozen_bytes(digest)), dtype=torch.uint8)
                _refs[digest] = store.put({FROZEN_FILE: file}, SCRATCH_LAYOUT)
        return {digest: _refs[digest] for digest in frozen_needed(config.model.frozen)}


def _expected(part: Part | None) -> Part:
    if part is None:
        raise SiteFailure("malformed", "it answered another kind of request")
    return part


_CALLS: dict[Kind, Callable[[str, Any], RemoteCall]] = {
    "prepare": _prepare,
    "train": _train,
    "measure": _measure,
    "compare": _compare,
    "deliver": _deliver,
}
