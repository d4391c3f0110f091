"""Validating heads at remote sites: which sites count, and what a site of release 0.1.0 can do instead."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from jepaflow.configs.federation import at_least
from jepaflow.models.statistics.moments import Moments
from jepaflow.tasks.data.prepared import PreparedData, Target
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.cross_validation import Validated, cross_validate
from jepaflow.tasks.evaluation.head import Head, HeadFitter, HeadSums
from jepaflow.tasks.evaluation.head_jobs import OLD_SHARPNESS
from jepaflow.tasks.evaluation.head_sums import HELD_OUT
from jepaflow.tasks.evaluation.label_sources import AtSites
from jepaflow.tasks.evaluation.scores import MIN_SAMPLES, ClassScores
from jepaflow.tasks.evaluation.site import EvaluationRequest
from jepaflow.tasks.run.executor import Executor, SiteFailure, TooFewAnswers
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.sharding.tensors import strip_prefix

# Release 0.1.0's sites only sharpen scores, so they are sent this much flatter.
OLD_FLATTENING = 0.03

Side = tuple[Candidate, PreparedData]


def validate_at_sites(
    sides: Sequence[Side],
    targets: Sequence[Target],
    scratch: str,
    threads: int,
    executor: Executor,
    given: Head | None = None,
) -> list[dict[str, Validated]]:
    """Each model's results. Only the sites that answer for every model count, so that none has more to go by.

    The first model's config rules, and the last is scored with the head that is `given`.
    """
    config, store = sides[0][0].config, Store(scratch)
    requests = [head_requests(*side, targets, config.verification.max_samples, threads, scratch) for side in sides]
    sites, old = set.intersection(*map(set, requests)), False
    failures: dict[str, SiteFailure] = {}
    quorum = at_least(config.federation.needed_share, len(sites))
    while sites and targets:
        answering = ({site: each[site] for site in sorted(sites)} for each in requests)
        asked = [AtSites(each, executor, store, config.verification.finetuned) for each in answering]
        try:
            found = [
                _by_old_jobs(at, targets, head)
                if old
                else cross_validate(at, targets, baseline=model.weights is None, given=head)
                for at, (model, _), head in zip(asked, sides, [None] * (len(sides) - 1) + [given], strict=True)
            ]
        except TooFewAnswers as error:
            if not old and any(map(_is_older, error.failures.values())):
                old = True
                continue
            sites, failures = sites - error.failures.keys(), failures | dict(error.failures)
            if len(sites) < quorum:
                raise TooFewAnswers("measure the heads", failures) from None
            continue
        if old or found[0] or config.federation.secure:
            return found
        old = True  # every class is in one fold, as the sites withhold small cells; the hold-out may still do
    return [{} for _ in sides]


def _is_older(failure: SiteFailure) -> bool:
    return failure.reason == "refused" and "cannot be read" in failure.evidence


def head_requests(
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
        if site.labelled.count >= site.fewest or site.secure
    }


def _by_old_jobs(sites: AtSites, targets: Sequence[Target], given: Head | None) -> dict[str, Validated]:
    """Release 0.1.0's jobs know no folds and no classes: they give plain accuracy, on the hold-out."""
    pooled: dict[str, Moments] = {}
    for tensors in sites.ask("probe"):
        for part in {name.partition(".")[0] for name in tensors}:
            moments = Moments.from_tensors(tensors, part)
            pooled[part] = pooled[part] + moments if part in pooled else moments
    heads: dict[str, tuple[Target, Head, np.ndarray]] = {}
    for part, moments in sorted(pooled.items()):
        target = targets[int(part.partition("/")[2])]
        if moments.is_finite() and moments.count > 1:
            sums = _head_sums(moments, len(target.classes) or 1)
            head = given if given and given.target == target.name else HeadFitter(target, {0: sums}).head()
            labels = sums.totals.round().long().numpy() if target.classes else np.array([moments.count])
            heads[part] = target, head.for_classes(target.classes), labels
    flattening = {part: OLD_FLATTENING if target.classes else 1.0 for part, (target, *_) in heads.items()}
    readouts = {
        f"{part}.{name}": torch.from_numpy(flattening[part] * getattr(head, name)).contiguous()
        for part, (_, head, _) in heads.items()
        for name in ("weight", "bias")
    }
    replies = list(sites.ask("score", readouts)) if readouts else []
    forms: dict[Target, list[Validated]] = defaultdict(list)
    for part, (target, head, labels) in heads.items():
        sent = [own for reply in replies if (own := strip_prefix(reply, part))]
        if sum(own["counts"].sum() for own in sent) < MIN_SAMPLES or (target.classes and np.count_nonzero(labels) < 2):
            continue
        groups, totals, counts = (np.concatenate([own[key] for own in sent]) for key in ("groups", "sums", "counts"))
        scores = ClassScores(np.full_like(groups, HELD_OUT), groups, 0 * groups, totals, counts, bool(target.classes))
        if target.classes:
            head = head.served(OLD_FLATTENING * OLD_SHARPNESS[np.sum([own["log_loss"] for own in sent], 0).argmin()])
        forms[target].append(
            Validated(
                target,
                "accuracy" if target.classes else "mae",
                head,
                labels,
                scores,
                scores,
                refits={HELD_OUT: head.for_classes(target.classes)},
            )
        )
    return {
        target.name: (max if target.classes else min)(forms[target], key=lambda form: form.scores.mean)
        for target in targets
        if target in forms
    }


def _head_sums(joint: Moments, columns: int) -> HeadSums:
    """From the moments of rows [features, label columns]."""
    count, (x, y) = torch.tensor(joint.count), (slice(-columns), slice(-columns, None))
    scatter = joint.scatter.float()
    return HeadSums(count, count.double(), joint.mean[x], scatter[x, x], count * joint.mean[y], scatter[y, x])
