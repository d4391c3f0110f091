"""What MLflow's page of a model version says about it."""

import shlex
from collections.abc import Sequence

from jepaflow.configs.support.text import listed, markdown_text, printable
from jepaflow.tasks.evaluation.head_scores import HeadScore
from jepaflow.tasks.registry.card import ModelCard
from jepaflow.tasks.run.summary import score_in_words

# MLflow keeps 5,000 characters of a description, and escaping may lengthen a line fivefold.
MAX_HEADS, MAX_CLASSES, MAX_LINE = 3, 20, 260


def describe_version(uri: str, card: ModelCard, scores: Sequence[HeadScore]) -> str:
    lines, spec = [], card.spec
    for prediction, score in zip(card.predictions[:MAX_HEADS], scores, strict=False):
        lines.append(f"Predicts {score.target} with {score_in_words(score.model_dump())}, on {score.n:,} labels.")
        lines += [f"Classes: {listed(prediction.classes, MAX_CLASSES)}."] if prediction.classes else []
    if card.predictions[MAX_HEADS:]:
        lines.append(f"Also predicts {listed(each.target for each in card.predictions[MAX_HEADS:])}.")
    size = f"{spec.size[0] / spec.rate:g} s at {spec.rate:g} Hz" if spec.rate else "{} × {} pixels".format(*spec.size)
    lines.append(f"Input: {spec.kind}s of {size}, with the channels {listed(spec.channels, 12)}.")
    tuned = ", then fine-tuned on labels" * card.config.verification.finetuned
    lines.append(f"A {card.encoder} encoder ({card.pooling} pooling), trained with {card.objective}{tuned}.")
    command, out = ("predict", "predictions.csv") if card.predictions else ("embed", "embeddings.npz")
    call = printable(shlex.join(["jepaflow", command, uri, "FOLDER", "--out", out]))
    return "\n\n".join([*(markdown_text(line[:MAX_LINE]) for line in lines), f"    {call}"])
