"""The job that ends a run at a site: it picks the best of its three models, and keeps that with a report of its own."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.pages import templates_beside
from jepaflow.tasks.delivery.choosing import Option, compared, interval_of, options, own_data, site_scores
from jepaflow.tasks.evaluation.cross_validation import Validated
from jepaflow.tasks.evaluation.head_scores import HeadScore
from jepaflow.tasks.evaluation.head_validation import one_blas_thread
from jepaflow.tasks.evaluation.novelty import fit_detector
from jepaflow.tasks.evaluation.site_scores import Delivered, DeliveryRequest, SiteModel, SiteScores
from jepaflow.tasks.faults.diagnosis import diagnose_run
from jepaflow.tasks.faults.finding import Finding, alarms
from jepaflow.tasks.faults.trace import Trace
from jepaflow.tasks.registry.card import ModelCard, Prediction, StoredModel
from jepaflow.tasks.report import wording
from jepaflow.tasks.run.executor import InProcess
from jepaflow.tasks.run.jobs import Heartbeat
from jepaflow.tasks.run.summary import figure, metric_name
from jepaflow.tasks.sharding.store import Store


def deliver_at_site(request: DeliveryRequest, heartbeat: Heartbeat) -> Delivered:
    torch.set_num_threads(request.threads)
    findings = _findings(request)
    if request.announcement.version is None:
        return Delivered(scores=SiteScores(), remarks=tuple(map(str, findings)))
    with one_blas_thread():
        found = options(request, heartbeat)
    results = compared(found)
    uses: SiteModel = next(iter(results), "shared")
    if request.out:
        shutil.rmtree(request.out, ignore_errors=True)
        Path(request.out).mkdir(parents=True)
        _stored(request, found[uses]).write(Path(request.out))
        write_atomically(Path(request.out, "report.html"), _report(request, uses, results, findings))
    scores = ", ".join(f"{name} {figure(each.estimate.value, each.metric)}" for name, each in results.items())
    chosen = f"This site uses the {uses} model" + (
        f": {scores}." if scores else ", as it has too few labels to compare."
    )
    told = site_scores(results, request.site.fewest, request.targets)
    return Delivered(scores=told, remarks=(*map(str, findings), chosen))


def _findings(request: DeliveryRequest) -> list[Finding]:
    traces = [*map(Trace.load, sorted(Path(request.traces).glob("round-*.json")))] if request.traces else []
    return alarms(diagnose_run({request.site.name: Trace.join(traces)}, request.candidate.config)) if traces else []


def _stored(request: DeliveryRequest, option: Option) -> StoredModel:
    """Its novelty detector is of the site's own samples."""
    encoder, told = option.encoder, request.announcement
    objective = encoder.load().cpu()
    predictions = tuple(
        Prediction.of(head, HeadScore.of(option.results[head.target]))
        if head.target in option.results
        else Prediction(target=head.target, classes=head.classes)
        for head in option.heads
    )
    card = ModelCard.of(
        objective,
        encoder.config,
        run_id=told.run,
        predictions=predictions,
        spec=encoder.spec,
        holdout_rule=told.rule,
        weights_hash=Store(encoder.store).manifest(str(encoder.weights)).weights_hash,
    )
    detector = fit_detector(encoder, own_data(request), request.scratch, request.threads, InProcess())
    return StoredModel(card, objective, tuple(option.heads), detector=detector)


def _report(
    request: DeliveryRequest, uses: SiteModel, results: Mapping[SiteModel, Validated], findings: Sequence[Finding]
) -> str:
    environment = templates_beside(__file__, figure=figure, interval=interval_of, metric_name=metric_name)
    return environment.get_template("report.html.jinja").render(
        site=request.site.name,
        told=request.announcement,
        uses=uses,
        results=results,
        findings=findings,
        wording=wording,
    )
