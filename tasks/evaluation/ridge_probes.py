"""Probes for data that stays at its sites: ridge read-outs, fitted from their moments and scored where they are."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from jepaflow.models.statistics.moments import Moments
from jepaflow.tasks.data.prepared import PreparedData, Target
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.evaluation.probe_sums import SHARPNESS
from jepaflow.tasks.evaluation.probes import Probe, Probing, declared_first
from jepaflow.tasks.evaluation.protocol import MIN_LABELS
from jepaflow.tasks.evaluation.scores import MIN_SAMPLES, Gain, Scores, paired_gain
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, EvaluationRequest, Sums
from jepaflow.tasks.evaluation.spectral.attributes import MAX_CLASSES, column_names
from jepaflow.tasks.evaluation.spectral.readout import Readout
from jepaflow.tasks.federation.update import Tensors
from jepaflow.tasks.run.executor import Executor, ask_each
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.sharding.tensors import strip_prefix

Side = tuple[Candidate, PreparedData]


@dataclass(frozen=True)
class Scored:
    head: Head
    scores: Scores


def ridge_probes(candidate: Candidate, data: PreparedData, scratch: str, threads: int, executor: Executor) -> Probing:
    found = _measure([(candidate, data), (candidate.untrained(), data)], scratch, threads, executor)
    probes, gains = [], []
    for target, (trained, untrained) in found.items():
        classify = target.kind == "classification"
        low, high = trained.scores.share_interval() if classify else trained.scores.interval()
        probe = Probe(
            target=target.name,
            kind="ridge",
            metric=_metric(target),
            higher_is_better=classify,
            n=trained.scores.samples,
            trained=trained.scores.mean,
            untrained=untrained.scores.mean,
            raw=math.nan,  # moments of raw samples would say too much of them
            interval=(max(0.0, low), high),
            protocol="held out",
        )
        probes.append(probe)
        gains.append(_gain(target, trained, untrained))
    return Probing(tuple(probes), next(iter(gains), None), tuple(trained.head for trained, _ in found.values()))


def label_gain(
    ours: Candidate,
    our_data: PreparedData,
    theirs: Candidate,
    their_data: PreparedData,
    scratch: str,
    threads: int,
    executor: Executor,
) -> Gain | None:
    """On the gate's target, over the same held-out samples. None where labels are too few."""
    found = _measure([(ours, our_data), (theirs, their_data)], scratch, threads, executor)
    return next((_gain(target, *sides) for target, sides in found.items()), None)


def _metric(target: Target) -> str:
    return "accuracy" if target.kind == "classification" else "mae"


def _gain(target: Target, ours: Scored, theirs: Scored) -> Gain:
    metric = f"{_metric(target)} on {target.name}, by ridge"
    return paired_gain(metric, target.kind == "classification", ours.scores, theirs.scores)


def _measure(sides: Sequence[Side], scratch: str, threads: int, executor: Executor) -> dict[Target, list[Scored]]:
    """Each side's result for each target that has enough labels, the gate's first. The first side's config rules."""
    config, store = sides[0][0].config, Store(scratch)
    targets = [each for each in declared_first(sides[0][1], config.verification) if len(each.classes) <= MAX_CLASSES]
    if not targets:
        return {}

    def ask(job: str, asked: Sequence[Mapping[str, EvaluationRequest]]) -> list[list[Sums]]:
        """Only the sites that answer for every side count, so that no side has more to go by."""
        sites, replies = set(asked[0]), []
        for requests in asked:
            wanted = {site: request for site, request in requests.items() if site in sites}
            replies.append(ask_each(executor, job, wanted, Sums, config.federation.quorum))
            sites &= {reply.site for reply in replies[-1]}
        return [[reply for reply in side if reply.site in sites] for side in replies]

    requests = [_requests(*side, targets, config.verification.max_samples, threads, scratch) for side in sides]
    moments = ask("probe", requests)
    readouts = [_fit(store, replies, targets) for replies in moments]
    refs = [store.put(tensors, SCRATCH_LAYOUT) for tensors in readouts]
    scoring = [
        {reply.site: asked[reply.site].model_copy(update={"readouts": ref}) for reply in replies}
        for asked, replies, ref in zip(requests, moments, refs, strict=True)
    ]
    scored = [_merge(store, *side, targets) for side in zip(ask("score", scoring), readouts, strict=True)]
    return {target: [side[target] for side in scored] for target in targets if all(target in side for side in scored)}


def _requests(
    candidate: Candidate, data: PreparedData, targets: Sequence[Target], samples: int, threads: int, scratch: str
) -> dict[str, EvaluationRequest]:
    total = sum(site.labelled.count for site in data.sites)
    return {
        site.name: EvaluationRequest(
            candidate=candidate,
            site=site,
            samples=math.ceil(samples * site.labelled.count / total),
            targets=tuple(targets),
            threads=threads,
            scratch=scratch,
        )
        for site in data.sites
        if site.labelled.count >= site.fewest
    }


def _parts(tensors: Tensors) -> set[str]:
    """Each is `form/place`: a form of the model, and a target's place."""
    return {name.partition(".")[0] for name in tensors}


def _target(part: str, targets: Sequence[Target]) -> Target:
    return targets[int(part.partition("/")[2])]


def _fit(store: Store, replies: Sequence[Sums], targets: Sequence[Target]) -> Tensors:
    pooled: dict[str, Moments] = {}
    for reply in replies:
        tensors = store.get(reply.ref).tensors
        for part in _parts(tensors):
            moments = Moments.from_tensors(tensors, part)
            pooled[part] = pooled[part] + moments if part in pooled else moments
    readouts = {}
    for part, moments in pooled.items():
        width = len(column_names(_target(part, targets)))
        readout = Readout([moments], len(moments.mean) - width)
        if moments.count >= MIN_LABELS and readout.finite and readout.varying(range(width)):
            readouts[f"{part}.weight"], readouts[f"{part}.bias"] = readout.fitted()
    return readouts


def _merge(store: Store, replies: Sequence[Sums], readouts: Tensors, targets: Sequence[Target]) -> dict[Target, Scored]:
    """Of a model's forms, the one that does best on a target."""
    scores: dict[str, Scores] = defaultdict(Scores.none)
    log_loss: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(SHARPNESS)))
    for reply in replies:
        tensors = store.get(reply.ref).tensors
        for part in _parts(tensors) & _parts(readouts):
            own = strip_prefix(tensors, part)
            scores[part] += Scores(own["groups"].numpy(), own["sums"].numpy(), own["counts"].numpy())
            log_loss[part] += own.get("log_loss", torch.zeros(())).numpy()
    forms: dict[Target, list[Scored]] = defaultdict(list)
    for part in sorted(part for part in scores if scores[part].samples >= MIN_SAMPLES):
        target = _target(part, targets)
        factor = SHARPNESS[log_loss[part].argmin()] if target.classes else 1.0
        weight, bias = (factor * readouts[f"{part}.{key}"].numpy() for key in ("weight", "bias"))
        forms[target].append(Scored(Head(target.name, target.classes, weight, bias), scores[part]))
    return {
        target: (max if target.classes else min)(found, key=lambda scored: scored.scores.mean)
        for target, found in forms.items()
    }
