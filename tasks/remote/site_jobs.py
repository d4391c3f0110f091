"""A site's side of each job: a signed request is handed to a local worker, and private details leave its reply.

The site keeps a run folder of its own, so the job is the very function that runs under every other executor.
"""

import contextlib
import math
import re
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from jepaflow.configs.data import MAX_CHANNELS, MAX_IMAGE_SIZE
from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.site import SiteSettings
from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.own_code import own_code
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.frozen.store import add_frozen, frozen_description, frozen_path
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.at_site import PreparedSite, PrepareRequest
from jepaflow.tasks.data.cache.hashing import name_of
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, ComparisonRequest, EvaluationRequest, Sums
from jepaflow.tasks.evaluation.site_scores import Delivered, DeliveryRequest, SiteScores
from jepaflow.tasks.faults.diagnosis import diagnose_run
from jepaflow.tasks.faults.finding import alarms
from jepaflow.tasks.faults.trace import Trace
from jepaflow.tasks.federation.secure import contribution
from jepaflow.tasks.remote.protocol import (
    FROZEN_FILE,
    SELECTIONS,
    Compare,
    Deliver,
    Failure,
    Measure,
    Prepare,
    Request,
    Response,
    Train,
    Trained,
    Work,
)
from jepaflow.tasks.remote.secure import Masker
from jepaflow.tasks.remote.settings import Refusal, config_at_site
from jepaflow.tasks.remote.site_models import publish, sign, versions_folder
from jepaflow.tasks.remote.transport import SiteFolder, reads_bundles, shared_store
from jepaflow.tasks.run.description import Run, save_run
from jepaflow.tasks.run.environment import Environment, usable_cores
from jepaflow.tasks.run.executor import Executor, Reply
from jepaflow.tasks.run.journal import SiteReply, SiteRequest
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.training.environment import current_environment
from jepaflow.tasks.training.labelled import LabelledSamples, weighed_by_labels

# A run's private state is kept so long after its last round, for the coordinator to resume it.
KEPT_SECONDS = 30 * 86400


def without_detail(error: str) -> str:
    """An error's text may quote a path, a record's name or a value. Only its type leaves the site."""
    kind = re.match(r"[A-Za-z]{1,40}(?=: )", error)
    return f"{kind[0] if kind else 'an error'}, whose text is in the site's log"


class SiteWork:
    """Does one request at a time, in `home`. `log` is for what must stay at the site."""

    def __init__(
        self, site: SiteSettings, key: Ed25519PrivateKey, home: Path, workers: Executor, log: Callable[[str], None]
    ) -> None:
        self._site, self._key, self._home, self._workers, self._log = site, key, home, workers, log
        self._fetched, self._scratch = Store(str(home / "fetched")), Store(str(home / "scratch"))
        self._masker = Masker(site, key, home / "nonces")

    def do(self, request: Request) -> Response:
        """Raises Refusal, or a SiteFailure whose evidence is private."""
        work = request.work
        self._masker.check(request)
        self._scratch.clear()
        if isinstance(work, Prepare):
            return Response(order=request.id, prepared=self._prepare(request, work))
        if isinstance(work, Train):
            self._receive_frozen(request, work)
            return Response(order=request.id, trained=self._train(request, work))
        if isinstance(work, Deliver):
            return Response(order=request.id, delivered=self._take_delivery(request, work))
        requests = self._evaluations(request, (work.ours, work.theirs) if isinstance(work, Compare) else (work,))
        job_request = ComparisonRequest(ours=requests[0], theirs=requests[1]) if requests[1:] else requests[0]
        ref = self._run(request, job_request, Sums).ref
        if request.secure:
            classes = max([1, *(len(target.classes) for target in requests[0].targets)])
            masked = self._masker.masked_sums(request, self._scratch.get(ref).tensors, classes)
            ref = self._scratch.put(masked, SCRATCH_LAYOUT)
        self._send(request, self._scratch, ref)
        return Response(order=request.id, sums=ref)

    def _evaluations(self, request: Request, parts: Sequence[Measure | Deliver]) -> list[EvaluationRequest]:
        for part in parts:
            self._receive_frozen(request, part)
        requests = [self._evaluation(part, secure=bool(request.secure)) for part in parts]
        self._fetch(request, [ref for part in parts for ref in (part.weights, part.readouts) if ref])
        for readouts in filter(None, (part.readouts for part in parts)):
            self._fetched.copy(readouts, self._scratch)
        return requests

    def _take_delivery(self, request: Request, work: Deliver) -> SiteScores:
        told, incoming = work.announcement, self._home / "incoming"
        self._log(f"Run {told.run[:8]} of {told.model} was {told.status}. {told.reason}")
        (evaluation,) = self._evaluations(request, [work])
        traces = next(self._home.glob(f"runs/{told.run}/sites/*/traces"), None)
        local = {"own": self._opened(work)[1].own, "out": str(incoming), "traces": traces and str(traces)}
        delivered = self._run(request, DeliveryRequest(**dict(evaluation), announcement=told, **local), Delivered)
        for remark in delivered.remarks:
            self._log(remark)
        if told.version:
            folder = versions_folder(self._home, told.model) / str(told.version)
            sign(incoming, self._key, self._site.coordinator, request.id)
            publish(incoming, folder, champion=told.status == "promoted")
            self._log(f"It is here as models:/{told.model}/{told.version}, with a report: {folder / 'report.html'}")
        return delivered.scores if self._masker.shares(request, "scores") else SiteScores()

    def _prepare(self, request: Request, work: Prepare) -> PreparedSite:
        config, fewest = config_at_site(work.settings, self._site), self._site.limits.fewest_samples
        if work.spec:
            self._check_spec(work.spec)
        asked = work.model_dump(include={"spec", "rule", "targets", "unattended"})
        job_request = PrepareRequest(site=self._site.name, seed=config.seed, data=config.data, fewest=fewest, **asked)
        prepared = self._run(request, job_request, PreparedSite)
        self._check_cell_size(prepared.site.train.count, "to train on")
        kept = prepared.model_copy(update={"targets": prepared.targets if work.targets is None else work.targets})
        token = name_of(kept.model_dump_json())
        (self._home / "prepared").mkdir(exist_ok=True)
        write_atomically(self._home / "prepared" / f"{token}.json", kept.model_dump_json())
        pathless = {part: getattr(prepared.site, part).model_copy(update={"path": token}) for part in SELECTIONS}
        site = prepared.site.model_copy(update=pathless)
        prepared = prepared.model_copy(update={"site": site, "own": None})
        if not request.secure:
            return prepared
        sums = {"sums": torch.tensor(prepared.sums, dtype=torch.float64).flatten()}
        masked = self._masker.masked(request, sums) if request.secure.nonce else {}
        changes: dict[str, object] = {"masked": {name: tuple(words.tolist()) for name, words in masked.items()}}
        if not self._masker.shares(request, "statistics"):
            changes |= {"sums": (), "site": site.model_copy(update={"profile": None})}
        return prepared.model_copy(update=changes | {"roster": self._masker.digest})

    def _train(self, request: Request, work: Train) -> Trained:
        (config, prepared, environment), folder = self._opened(work), RunFolder(self._home / "runs" / work.run)
        site = weighed_by_labels(prepared.site) if work.labels else prepared.site
        samples, held_out = self._labels(prepared, work) if work.labels else (site.train.count, site.holdout.count)
        self._check_cell_size(min(samples, work.steps * config.train.batch_size), "in this round")
        if not folder.path.exists():
            self._forget_old_runs()
        data = PreparedData(
            fingerprint=prepared.fingerprint,
            spec=work.spec,
            sites=(site,) * (work.site + 1),  # its place among the sites seeds its batches and views
            reference=None,
            targets=prepared.targets,
            holdout_rule=prepared.rule,
            cache_bytes=0,
            notes=(),
        )
        plan = {"environment": environment, "active": (work.site,), "local_steps": work.steps, "parameters": 0}
        plan |= {"started": request.issued, "config": config, "data": data, "labels": work.labels}
        save_run(folder, Run.model_validate(plan))
        store, private = Store(str(folder.store)), Store(str(folder.site_store(work.site)))
        if work.state and not private.exists(work.state):
            raise Refusal("its private state for this run is gone. Start a new run")
        for ref in set(private.refs()) - {work.state}:
            private.remove(ref)
        self._fetch(request, [work.weights])
        try:
            self._fetched.copy(work.weights, store)
            told = work.model_dump(include={"site", "round", "attempt", "weights", "state"})
            reply = self._run(request, SiteRequest(run_folder=str(folder.path), **told), SiteReply)
            if reply.update and request.secure:
                part = contribution(store.get(reply.update).tensors, site.train.count, reply.metrics)
                reply = reply.model_copy(
                    update={"update": store.put(self._masker.masked(request, part), config.sharding)}
                )
            if reply.update:
                self._send(request, store, reply.update)
        finally:
            store.clear()
        if reply.failure:
            self._log(reply.failure.evidence)
        trace, shared = Trace.load(folder.trace(work.site, work.round)), self._masker.shares(request, "traces")
        if not shared:  # the coordinator cannot diagnose it
            for finding in alarms(diagnose_run({self._site.name: trace}, config)):
                self._log(f"In round {work.round}: {finding}")
        return Trained(
            failure=reply.failure and Failure(reason="error", evidence=without_detail(reply.failure.evidence)),
            trace=self._fit_to_leave(trace, held_out < site.fewest) if shared else None,
            metrics=reply.metrics if shared else {},
            **reply.model_dump(include={"update", "state", "seconds"}),
        )

    def _labels(self, prepared: PreparedSite, work: Train) -> tuple[int, int]:
        """How many it would fine-tune on, and how many it holds out."""
        known = {target.name: len(target.classes) for target in prepared.targets}
        if any(known.get(label.target) != label.classes for label in work.labels):
            raise Refusal("it has not prepared the labels that were asked for")
        trained, held_out = (len(LabelledSamples(prepared.site, work.labels, held_out=side)) for side in (False, True))
        return trained, held_out

    def _fit_to_leave(self, trace: Trace, few_held_out: bool) -> Trace:
        crash = trace.crash and trace.crash.model_copy(update={"message": without_detail(trace.crash.message)})
        return trace.model_copy(update={"crash": crash, "validations": () if few_held_out else trace.validations})

    def _evaluation(self, work: Measure | Deliver, *, secure: bool) -> EvaluationRequest:
        config, prepared, environment = self._opened(work)
        self._check_cell_size(prepared.site.train.count, "to train on")
        if work.job == "evaluate":
            self._check_cell_size(prepared.site.holdout.count, "held out")
        targets = {target.name: target for target in prepared.targets}
        if not targets.keys() >= set(work.targets):
            raise Refusal("it has not prepared the labels that were asked for")
        return EvaluationRequest(
            candidate=Candidate(
                config=config, spec=work.spec, device=environment.device, store=self._fetched.url, weights=work.weights
            ),
            site=prepared.site.model_copy(update={"secure": secure}),
            samples=work.samples,
            targets=tuple(targets[name] for name in work.targets),
            threads=environment.threads,
            scratch=self._scratch.url,
            readouts=work.readouts,
        )

    def _opened(self, work: Work) -> tuple[Config, PreparedSite, Environment]:
        """The limit on sums is today's, whatever it was when the data was prepared."""
        config, limits = config_at_site(work.settings, self._site), self._site.limits
        path = self._home / "prepared" / f"{work.data}.json"
        if not path.is_file():
            raise Refusal("it no longer has the data as it was prepared for this run. Start a new run")
        prepared = PreparedSite.read(path)
        if (work.spec.kind, work.spec.shape) != (prepared.spec.kind, prepared.spec.shape):
            raise Refusal("the model is for samples of another shape than it prepared")
        site = prepared.site.model_copy(update={"fewest": limits.fewest_samples})
        threads = min(work.threads, limits.threads or usable_cores())
        config = config.model_copy(update={"train": config.train.model_copy(update={"threads": threads})})
        return config, prepared.model_copy(update={"site": site}), current_environment(config, 1)

    def _check_spec(self, spec: InputSpec) -> None:
        fits = 0 < len(spec.channels) <= MAX_CHANNELS and 0 < math.prod(spec.size) <= MAX_IMAGE_SIZE**2
        if spec.kind != self._site.data.kind or not fits:
            raise Refusal(f"it cannot make samples of that kind or shape: its data is {self._site.data.kind}s")

    def _check_cell_size(self, samples: int, which: str) -> None:
        if samples < (fewest := self._site.limits.fewest_samples):
            raise Refusal(f"it has too few samples {which}, and sends nothing that is computed from under {fewest}")

    def _run(self, request: Request, job_request: Value, reply: type[Reply]) -> Reply:
        deadline = min(filter(None, (request.deadline, self._site.limits.seconds)), default=None)
        return self._workers.call(request.work.job, job_request, reply, deadline, self._site.name)

    def _fetch(self, request: Request, refs: list[str]) -> None:
        """What the last request fetched is kept until one needs something new: a round follows its evaluation."""
        shelf, have = shared_store(self._site.store, request.shelf, request.patience), set(self._fetched.refs())
        for ref in have.difference(refs) if not have.issuperset(refs) else ():
            self._fetched.remove(ref)
        for ref in set(refs) - have:
            if shelf.manifest(ref).stored_bytes > (most := self._site.limits.model_megabytes) * 1e6:
                raise Refusal(f"the model is over its limits.model_megabytes, {most:g}")
            shelf.copy(ref, self._fetched)
            try:
                self._fetched.verify(ref)
            except BaseException:  # or every retry would find the same damaged copy
                self._fetched.remove(ref)
                raise

    def _receive_frozen(self, request: Request, work: Work) -> None:
        """Only those that the site's config accepts. The hash covers the network's description too."""
        digest = config_at_site(work.settings, self._site).model.frozen
        while digest:
            if digest not in self._site.frozen_models:
                raise Refusal(f"it does not accept this frozen model. To do so, add to its frozen_models: {digest}")
            if not frozen_path(digest).exists():
                if digest not in work.frozen:
                    raise Refusal("the frozen model was not sent")
                self._fetch(request, [ref := work.frozen[digest]])
                add_frozen(self._fetched.get(ref).tensors[FROZEN_FILE].numpy().tobytes(), digest)
                self._fetched.remove(ref)
            described = frozen_description(digest).config
            if own_code(described):
                raise Refusal("the frozen model needs code that is not built in")
            digest = described.model.frozen

    def _send(self, request: Request, store: Store, ref: str) -> None:
        folder = SiteFolder(self._site.store, self._site.name, request.patience)
        folder.send(request.id, store, ref, bundle=reads_bundles(self._site.store, request.shelf))

    def _forget_old_runs(self) -> None:
        for start in self._home.glob("runs/*/run.json"):
            with contextlib.suppress(OSError):
                if time.time() - start.stat().st_mtime > KEPT_SECONDS:
                    shutil.rmtree(start.parent)
