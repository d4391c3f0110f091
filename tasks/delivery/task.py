"""The coordinator's side of the last stage, as a Prefect task: each site is told the verdict, and sent the model."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from prefect import task
from prefect.cache_policies import NO_CACHE

from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.delivery.choosing import CENTRED, SHARED
from jepaflow.tasks.evaluation.candidate import Candidate, final_candidate
from jepaflow.tasks.evaluation.cross_validation import NO_FOLD, Validated, class_weights, head_tensors
from jepaflow.tasks.evaluation.head import HeadFitter
from jepaflow.tasks.evaluation.head_validation import one_blas_thread
from jepaflow.tasks.evaluation.label_sources import AtSites
from jepaflow.tasks.evaluation.remote_heads import head_requests
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, EvaluationRequest
from jepaflow.tasks.evaluation.site_scores import Announcement, Delivered, DeliveryRequest
from jepaflow.tasks.faults.finding import Finding, Fix
from jepaflow.tasks.federation.attempts import was_down
from jepaflow.tasks.federation.update import Tensors
from jepaflow.tasks.registry.promotion import as_served
from jepaflow.tasks.report.results import Results, verdict
from jepaflow.tasks.run.description import Run, load_run
from jepaflow.tasks.run.executor import Executor, SiteFailure, TooFewAnswers, outcomes_of
from jepaflow.tasks.run.journal import RoundRecord, read_journal
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.sharding.tensors import add_prefixes

# Simulated sites are only scored, and with more than these that would take longer than a short training.
MAX_SIMULATED_SITES = 64
# The small network of `adapt` needs about so many steps.
MIN_ADAPTING_STEPS = 250
REDELIVER = Fix(text="See the site's log. The next run or `jepaflow fit` sends it a model again.")


@task(name="deliver", cache_policy=NO_CACHE)
def deliver(folder: RunFolder, executor: Executor, results: Results) -> Results:
    """A site that misses it gets a finding, and never fails the run."""
    run, history = load_run(folder), read_journal(folder)
    if not (places := _recipients(run, history[-1], results)):
        return results
    data = run.data.model_copy(update={"sites": tuple(run.data.sites[place] for place in places)})
    model = as_served(final_candidate(folder, run, history[-1]), results.probing)
    heads = results.probing.validated if results.registration else ()
    scratch, targets = str(folder.scratch), tuple(each.target for each in heads)
    summing = _summing(model, data, heads, run, scratch)
    tensors = _shared(heads) | _centred(AtSites(summing, executor, Store(scratch)), heads)
    common = {
        "candidate": model if results.registration else model.untrained(),
        "targets": targets,
        "threads": run.environment.threads,
        "scratch": scratch,
        "readouts": Store(scratch).put(tensors, SCRATCH_LAYOUT) if tensors else None,
        "announcement": _announcement(folder, run, history, results),
    }
    requests = {}
    for place, site in zip(places, data.sites, strict=True):
        own = {"site": site, "samples": summing[site.name].samples if site.name in summing else 0}
        out = {"out": str(folder.site_model(place))} if run.config.federation.named else {}
        requests[site.name] = DeliveryRequest.model_validate(common | own | out)
    outcomes = outcomes_of(executor, "deliver", requests, Delivered)
    missed = [
        Finding(
            cause="not_delivered",
            severity="warning",
            site=site,
            evidence=f"It has no result of this run: {why}.",
            fix=REDELIVER,
        )
        for site, why in outcomes.items()
        if isinstance(why, SiteFailure)
    ]
    scores = {site: each.scores for site, each in outcomes.items() if isinstance(each, Delivered)}
    return replace(results, findings=[*results.findings, *missed], site_scores=scores)


def _recipients(run: Run, last: RoundRecord, results: Results) -> list[int]:
    """Remote sites hear every verdict, unless they run release 0.1.0. Others matter only if there is a model."""
    federation, sites = run.config.federation, run.data.sites
    if run.config.runner.kind == "remote":
        down = [] if results.registration else was_down(last)
        return [place for place, site in enumerate(sites) if site.release and place not in down]
    scored = results.probing.heads and (federation.named or len(sites) <= MAX_SIMULATED_SITES)
    if not (results.registration and scored and len(sites) > 1):
        return []
    return [place for place, site in enumerate(sites) if site.labelled.count or (federation.named and site.train.count)]


def _announcement(folder: RunFolder, run: Run, history: Sequence[RoundRecord], results: Results) -> Announcement:
    """A site alone takes as many steps as it took in the run."""
    config, (status, reason) = run.config, verdict(history, results)
    steps = config.federation.rounds * run.local_steps or math.ceil(config.train.steps / len(run.active))
    steps = max(steps, MIN_ADAPTING_STEPS) if config.model.objective == "adapt" else steps * config.federation.alone
    version = results.registration.model_uri.rpartition("/")[2] if results.registration else None
    told = {
        "run": folder.id,
        "model": config.model_name[:256],
        "version": version,
        "status": status,
        "reason": reason[:2000],
    }
    return Announcement.model_validate(told | {"rule": run.data.holdout_rule, "alone_steps": steps})


def _summing(
    model: Candidate, data: PreparedData, heads: Sequence[Validated], run: Run, scratch: str
) -> Mapping[str, EvaluationRequest]:
    if not (heads and any(site.labelled.count for site in data.sites)):
        return {}
    targets, samples = [each.target for each in heads], run.config.verification.max_samples
    return head_requests(model, data, targets, samples, run.environment.threads, scratch)


def _shared(heads: Sequence[Validated]) -> Tensors:
    by_fold = ({**each.refits, NO_FOLD: each.head.for_classes(each.target.classes)} for each in heads)
    return add_prefixes(**{f"{SHARED}.{place}": head_tensors(each) for place, each in enumerate(by_fold)})


def _centred(sites: AtSites, heads: Sequence[Validated]) -> Tensors:
    """Without each fold, and with all. If a site does not answer, personal heads go without them."""
    weights = {str(place): class_weights(each.target, each.labels[None]) for place, each in enumerate(heads)}
    tensors: Tensors = {}
    with contextlib.suppress(TooFewAnswers), one_blas_thread():
        for name, place, folds, _ in sites.sums(weights, "sum_centred") if sites.requests else ():
            fitter = HeadFitter(heads[place].target, folds, name, sites.standardise)
            refits = {fold: fitter.head({fold}) for fold in range(NO_FOLD + 1) if set(folds) != {fold}}
            tensors |= add_prefixes(**{f"{CENTRED}.{place}": head_tensors(refits)})
    return tensors
