"""The supervised stage of a run: planning its rounds, and keeping its encoder only if that beats the frozen one.

The stage has a run folder of its own inside the run's, so the one round loop journals, screens and resumes it.
"""

import math
import time
from collections.abc import Mapping

import torch

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.objectives.supervised import PRETRAINED, LabelSpec, Supervised
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.evaluation.candidate import FINETUNED, Candidate, candidate_of
from jepaflow.tasks.evaluation.cross_validation import Validated
from jepaflow.tasks.evaluation.head_validation import declared_first, labelled_pool, validate_heads
from jepaflow.tasks.evaluation.scores import MIN_SAMPLES, Gain
from jepaflow.tasks.evaluation.site import SCRATCH_LAYOUT, EvaluationRequest, Sums
from jepaflow.tasks.faults.diagnosis import diagnose_run
from jepaflow.tasks.faults.finding import Finding
from jepaflow.tasks.federation.findings import SiteTraces, training_findings
from jepaflow.tasks.run.description import Run, StartingPoint, finetuning_folder, load_run, save_run
from jepaflow.tasks.run.executor import Executor, TooFewAnswers, ask_each, quorum_for
from jepaflow.tasks.run.journal import read_journal
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.sharding.tensors import strip_prefix
from jepaflow.tasks.training.injection.registry import TRAINING_FAULTS
from jepaflow.tasks.training.labelled import weighed_by_labels
from jepaflow.tasks.verification.checks import gain_check
from jepaflow.tasks.verification.paired import PairedComparison


class Finetuning(Value):
    """`gain` is over the same run's encoder before fine-tuning. `journal_head` is that of the stage's own journal.

    `weights_hash` is of an encoder that was kept.
    """

    kept: bool
    reason: str
    gain: Gain | None = None
    journal_head: str | None = None
    weights_hash: str | None = None


def check_finetuning(config: Config, data: PreparedData) -> None:
    """Before the run starts. What remote sites hold out is known only later."""
    if config.model.objective == "adapt" and config.adapt.embedding not in ("auto", "network"):
        raise InputError(f"finetune.steps: adapt.embedding={config.adapt.embedding} has nothing to train. Unset one.")
    verification = config.verification.model_copy(update={"finetuned": True})
    if not (labelled_pool(data, verification)[1] if data.readable else declared_first(data, verification)):
        raise InputError(
            f"finetune.steps: takes {MIN_SAMPLES} labels to train on, and {MIN_SAMPLES} held-out ones to be judged by. "
            "Add labels, raise data.holdout, or unset it."
        )


def open_stage(folder: RunFolder, executor: Executor) -> RunFolder | Finetuning:
    """The stage's folder, or else why it cannot be run."""
    run, last, stage = load_run(folder), read_journal(folder)[-1], finetuning_folder(folder)
    if stage.start.exists():
        return stage
    model, scratch = _tunable(candidate_of(folder, run, last)), str(folder.scratch)
    try:
        (heads,) = validate_heads([(model, run.data)], scratch, run.environment.threads, executor)
        active = _sites_with_labels(run, model, list(heads.values()), scratch, executor) if heads else ()
    except TooFewAnswers as error:
        return _not_kept(f"{error}.")
    if not active or run.config.federation.drawn(len(active)) < run.config.federation.fewest_updates:
        return _not_kept("too few sites have enough labels on both sides of the split.")
    return write_stage(folder, run, model, heads, active)


def write_stage(
    folder: RunFolder, run: Run, model: Candidate, heads: Mapping[str, Validated], active: tuple[int, ...]
) -> RunFolder:
    """The stage starts from `model` and its fitted `heads`, at the `active` sites."""
    last, stage = read_journal(folder)[-1], finetuning_folder(folder)
    labels = tuple(
        LabelSpec(
            target=name, classes=len(each.target.classes), unit=1 if each.target.classes else each.scores.mean or 1
        )
        for name, each in heads.items()
    )
    objective = Supervised(model.load().cpu(), labels, run.config.views)
    for linear, label in zip(objective.heads, labels, strict=True):
        if not label.classes:  # only the fitted head knows a number's mean and range
            head = heads[label.target].head
            linear.load_state_dict(
                {key: torch.from_numpy(getattr(head, key) / label.unit) for key in ("weight", "bias")}
            )
    start, config = StartingPoint(source=last.hash), _stage_config(model.config, folder)
    start.save(stage, objective.weights(), None)
    # The reference samples judge an update by the pretraining's loss, which labels may well raise.
    data = {"sites": tuple(map(weighed_by_labels, run.data.sites)), "reference": None, "notes": ()}
    plan = {
        "started": time.time(),
        "config": config,
        "data": run.data.model_copy(update=data),
        "active": active,
        "local_steps": math.ceil(
            config.train.steps / (config.federation.rounds * config.federation.drawn(len(active)))
        ),
        "parameters": sum(each.numel() for each in objective.parameters() if each.requires_grad),
        "starting_point": start,
        "labels": labels,
    }
    save_run(stage, run.model_copy(update=plan))
    return stage


def judge_stage(folder: RunFolder, executor: Executor) -> Finetuning:
    """An encoder that is kept is left in the run's scratch, for `final_candidate`."""
    run, stage, scratch = load_run(folder), finetuning_folder(folder), str(folder.scratch)
    frozen, last = candidate_of(folder, run, read_journal(folder)[-1]), read_journal(stage)[-1]
    (folder.scratch / FINETUNED).unlink(missing_ok=True)
    if last.outcome == "stopped" and last.verdict:
        return _not_kept(f"it was stopped in round {last.round}, as {last.verdict.evidence}.", None, last.hash)
    weights = Store(scratch).put(
        strip_prefix(Store(str(stage.store)).get(last.result).tensors, PRETRAINED), SCRATCH_LAYOUT
    )
    tuned = _tunable(frozen).model_copy(update={"store": scratch, "weights": weights})
    paired = PairedComparison((tuned, run.data), (frozen, run.data), scratch, run.environment.threads, executor)
    try:
        gain = paired.gain_on(load_run(stage).labels[0].target, ())
    except TooFewAnswers as error:
        return _not_kept(f"{error}.", None, last.hash)
    if not gain:
        return _not_kept("the held-out labels are too few to score it.", None, last.hash)
    if (check := gain_check(gain, baseline="frozen")).result != "pass":
        return _not_kept(f"it does not clearly beat the frozen encoder. {check.reason}", gain, last.hash)
    write_atomically(folder.scratch / FINETUNED, tuned.model_dump_json())
    digest = Store(scratch).manifest(weights).weights_hash
    reason = f"It was fine-tuned: labels trained the encoder, so only held-out ones are scored. {check.reason}"
    return Finetuning(kept=True, reason=reason, gain=gain, journal_head=last.hash, weights_hash=digest)


def stage_findings(folder: RunFolder) -> list[Finding]:
    """The rules are made for pretraining, so only what stopped the stage or cost it an update counts.

    None is critical, since the encoder from before the stage is still there.
    """
    if not (stage := finetuning_folder(folder)).start.exists():
        return []
    run, history = load_run(stage), read_journal(stage)
    traces = SiteTraces(stage, [site.name for site in run.data.sites])
    critical = [each for each in diagnose_run(traces.through(len(history)), run.config) if each.severity == "critical"]
    return [
        each.model_copy(
            update={
                "severity": "warning" if each.severity == "critical" else each.severity,
                "evidence": f"In fine-tuning: {each.evidence}",
                "fix": each.fix.model_copy(update={"set": {}}),
            }
        )
        for each in training_findings(run, history, critical)
    ]


def _not_kept(why: str, gain: Gain | None = None, head: str | None = None) -> Finetuning:
    return Finetuning(kept=False, reason=f"Fine-tuning was not kept: {why}", gain=gain, journal_head=head)


def _tunable(model: Candidate) -> Candidate:
    return (model.with_embedding("network") if model.is_adapted else model).as_finetuned()


def _sites_with_labels(
    run: Run, model: Candidate, heads: list[Validated], scratch: str, executor: Executor
) -> tuple[int, ...]:
    """Those that have a batch of labels that are not held out. Under secure aggregation, all must."""
    if run.data.secure:
        return run.active
    sites, targets = run.data.sites, tuple(each.target for each in heads)
    requests = {
        site.name: EvaluationRequest(
            candidate=model, site=site, samples=site.labelled.count, targets=targets, threads=1, scratch=scratch
        )
        for site in sites
        if site.labelled.count >= site.fewest
    }
    replies = ask_each(executor, "count_labels", requests, Sums, quorum_for(run.config, run.data))
    counts = {
        each.site: max(int(by_fold.sum()) for by_fold in Store(scratch).get(each.ref).tensors.values())
        for each in replies
    }
    return tuple(place for place, site in enumerate(sites) if counts.get(site.name, 0) >= max(2, site.fewest))


def _stage_config(config: Config, folder: RunFolder) -> Config:
    finetune = config.finetune
    train = {"steps": finetune.steps, "epochs": None, "lr": finetune.lr or config.train.lr}
    sections = {
        "train": config.train.model_copy(update=train | {"optimizer": "adamw", "hyperparameters": {}}),
        "federation": config.federation.model_copy(update={"rounds": min(finetune.rounds, finetune.steps)}),
        "sharding": config.sharding.model_copy(update={"store": folder.url}),
    }
    return config.model_copy(
        update=sections | {"inject": tuple(i for i in config.inject if i.fault not in TRAINING_FAULTS)}
    )
