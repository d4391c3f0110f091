"""The gate: did the encoder measurably learn, against its untrained baseline and its initial weights?"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from jepaflow.configs.section import Value
from jepaflow.configs.support.text import listed
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.objectives.adapt import Adapt
from jepaflow.models.objectives.base import Objective
from jepaflow.tasks.evaluation.agreement import Agreement
from jepaflow.tasks.evaluation.candidate import candidate_of, final_candidate
from jepaflow.tasks.evaluation.evaluate import Evaluation
from jepaflow.tasks.evaluation.held_out import RETRIEVAL
from jepaflow.tasks.evaluation.probes import Probing
from jepaflow.tasks.evaluation.scores import MIN_SAMPLES, Gain, paired_gain
from jepaflow.tasks.faults.finding import Finding
from jepaflow.tasks.run.description import load_run
from jepaflow.tasks.run.executor import Executor
from jepaflow.tasks.run.journal import read_journal
from jepaflow.tasks.verification.checks import Check, Result, gain_check
from jepaflow.tasks.verification.paired import PairedComparison

# Untrained and healthy encoders spread by tenths of their features' length; collapsed ones by thousandths.
MIN_SPREAD = 0.02
# Training concentrates features, so RankMe may well fall below the untrained encoder's, but not to a tenth of it.
MIN_RANK_SHARE = 0.1
MIN_RANK = 1.5
# A projector or predictor can learn while the encoder stands still (a frozen EMA target).
# A few hundred steps rotate an encoder's matrices by tenths of a radian; weight decay alone does not rotate them.
MIN_ANGLE = 0.02
WITHOUT_LABELS = (
    "Without labels, a pass shows that the encoder learned structure in the data, not that it is useful for your task. "
    f"With {MIN_SAMPLES} labels accuracy decides, and 100 measure it to about 10 points."
)
OLD_SITE = "A site's jepaflow is too old to test embeddings, so retrieval decided, which noise can pass. Upgrade it."


class Verification(Value):
    """`remark` says what a pass does not show."""

    passed: bool = False
    checks: tuple[Check, ...] = ()
    loss: float | None = None
    cosine_similarity: float | None = None
    embedding_energy: float | None = None
    alignment_score: float | None = None
    gain: Gain | None = None
    remark: str | None = None


def verify(
    objective: Objective,
    start: Objective,
    trained: Evaluation,
    untrained: Evaluation,
    probe_gain: Gain | None,
    findings: Sequence[Finding],
    over_start: Gain | None = None,
    finetuned: bool = False,
) -> Verification:
    """`start` has the weights that training began from. Where those were trained too, `over_start` is the gain.

    An objective that was `finetuned` after `trained` was measured is judged by labels, not by those measures.
    """
    held_out = trained.held_out
    gain, structure, remark = (probe_gain, [], None) if probe_gain else _without_labels(trained, untrained)
    min_rank = max(MIN_RANK, MIN_RANK_SHARE * untrained.spectral.rankme)
    measured = [
        ("alignment", held_out.cosine_similarity, objective.alignment_threshold, "The cosine of prediction and target"),
        ("feature_spread", trained.spectral.spread, MIN_SPREAD, "The embeddings' spread between samples"),
        ("target_spread", held_out.target_spread, MIN_SPREAD, "The targets' spread between samples"),
        ("rankme", trained.spectral.rankme, min_rank, "The embeddings' effective rank"),
    ]
    checks = (
        _finite(objective.state_dict()),
        encoder_moved(objective.embedder(), start.embedder()),
        _no_critical(findings),
        *(_at_least(*check, samples=held_out.samples) for check in measured if not finetuned),
        *structure,
        # A frozen model as published is worth serving, and is served if the labels prefer it.
        *([] if isinstance(objective, Adapt) else [gain_check(gain)]),
        *([gain_check(over_start, "gain_over_start", "at the start")] if over_start else []),
    )
    passed = all(check.result == "pass" for check in checks)
    return Verification(
        passed=passed,
        remark=remark if passed else None,
        checks=checks,
        gain=gain,
        **held_out.model_dump(include={"loss", "cosine_similarity", "embedding_energy", "alignment_score"}),
    )


def _without_labels(trained: Evaluation, untrained: Evaluation) -> tuple[Gain, list[Check], str]:
    """The gain over the untrained baseline, the checks that stand in for labels, and the remark on a pass."""
    if not (trained.agreement and untrained.agreement):
        return paired_gain(RETRIEVAL, True, trained.retrieval, untrained.retrieval), [], f"{WITHOUT_LABELS} {OLD_SITE}"
    return (
        trained.agreement.gain_over_untrained(untrained.agreement),
        [structure_check(trained.agreement)],
        WITHOUT_LABELS,
    )


def structure_check(agreement: Agreement) -> Check:
    """Overlapping views share their noise, so an encoder can learn to match them on data that has no structure."""
    check = gain_check(agreement.over_chance(), "structure", "by chance")
    if check.result != "fail":
        return check
    reason = "To this encoder, one half of a sample tells nothing of the other, as in pure noise. Look at the data."
    return check.model_copy(update={"reason": f"{reason} {check.reason}"})


def _at_least(name: str, value: float, threshold: float, subject: str, samples: int) -> Check:
    if samples < MIN_SAMPLES:
        reason = f"{samples} held-out samples are too few to measure it; {MIN_SAMPLES} are needed."
        return Check(name=name, result="inconclusive", value=value, threshold=threshold, reason=reason)
    reason = f"{subject} is {value:.3g}, and must reach {threshold:.3g}."
    result: Result = "pass" if value >= threshold else "fail"
    return Check(name=name, result=result, value=value, threshold=threshold, reason=reason)


def _finite(weights: Mapping[str, Tensor]) -> Check:
    bad = [name for name, tensor in weights.items() if not tensor.isfinite().all()]
    reason = f"{bad[0]} holds NaN or Inf." if bad else "Every weight is finite."
    return Check(name="finite_weights", result="fail" if bad else "pass", value=len(bad), threshold=0, reason=reason)


@torch.no_grad()
def encoder_moved(encoder: nn.Module, start: nn.Module) -> Check:
    """The mean angle of its weight matrices from their initial values. One that began at zero has no angle."""
    weights = zip(encoder.parameters(), start.parameters(), strict=True)
    pairs = [(now.cpu(), then.cpu()) for now, then in weights if now.ndim > 1 and then.any()]
    cosines = [torch.cosine_similarity(now.flatten().double(), then.flatten().double(), 0) for now, then in pairs]
    angle = sum(float(cosine.clamp(-1, 1).acos()) for cosine in cosines) / max(1, len(cosines))
    reason = f"The encoder's own weights rotated by {angle:.2g} radians in training, and must reach {MIN_ANGLE}."
    reason = reason if angle >= MIN_ANGLE else f"Training hardly changed the encoder. {reason}"
    result: Result = "pass" if angle >= MIN_ANGLE else "fail"
    return Check(name="encoder_moved", result=result, value=angle, threshold=MIN_ANGLE, reason=reason)


def _no_critical(findings: Sequence[Finding]) -> Check:
    causes = [finding.cause for finding in findings if finding.severity == "critical"]
    reason = f"Training went wrong: {', '.join(causes)}." if causes else "No finding is critical."
    result: Result = "fail" if causes else "pass"
    return Check(name="no_critical_finding", result=result, value=len(causes), threshold=0, reason=reason)


def verify_heads(probing: Probing) -> Verification:
    """A fit's encoder has passed the gate already, so it only needs a head."""
    labels = probing.head_scores[0].labels if probing.heads else 0
    reason = (
        f"A head was fitted on {labels:,} labels. The encoder is unchanged."
        if labels
        else "No head could be fitted and scored. Add labels: a remote site withholds a class that it has few of."
    )
    check = Check(name="heads_fitted", result="pass" if labels else "fail", value=labels, threshold=1, reason=reason)
    return Verification(passed=bool(labels), checks=(check,), gain=probing.gain)


def run_gate(
    folder: RunFolder,
    trained: Evaluation,
    untrained: Evaluation,
    probe_gain: Gain | None,
    findings: Sequence[Finding],
    executor: Executor,
) -> Verification:
    run, history = load_run(folder), read_journal(folder)
    candidate, pretrained = final_candidate(folder, run, history[-1]), candidate_of(folder, run, history[-1])
    start, over_start = candidate.untrained(), None
    if run.starting_point:
        start = pretrained.model_copy(update={"weights": history[0].result})
        scratch = str(folder.scratch)
        paired = PairedComparison((candidate, run.data), (start, run.data), scratch, run.environment.threads, executor)
        over_start = paired.gain()
    finetuned = candidate != pretrained
    verification = verify(
        candidate.load(), start.load(), trained, untrained, probe_gain, findings, over_start, finetuned
    )
    if not trained.absent:
        return verification
    reason = f"Not measured at {listed(trained.absent)}: no answer came, or too few samples are held out there."
    skipped = Check(name="all_sites_measured", result="skipped", value=len(trained.absent), threshold=0, reason=reason)
    return verification.model_copy(update={"checks": (skipped, *verification.checks)})
