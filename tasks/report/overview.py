"""What a user asks first: how good the model is, against what, where it is weak, and what to do next."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jepaflow.configs.schema import Config
from jepaflow.configs.support.text import listed
from jepaflow.configs.training import TrainConfig
from jepaflow.tasks.report.wording import fix_command
from jepaflow.tasks.run.summary import Summary, figure, score_in_words

# With a class that is found less often, the next step is more labels.
WEAK_RECALL = 0.8
MAX_WEAK = 3
LABELS_TO_ADD, LONGER = 40, 3


@dataclass(frozen=True)
class Advice:
    text: str
    command: str


def answers(summary: Summary) -> Iterator[tuple[str, str]]:
    """Each question that this run can answer, with its answer."""
    if summary.heads:
        head, served = summary.heads[0], "This is what predict delivers." if summary.passed else "It is not registered."
        scored = f"{head['n']:,} labels ({head['target']!r}) that its head was not fitted on"
        yield "How good", f"{score_in_words(head)}, on {scored}. {served}"
    elif summary.passed:
        yield "How good", "Unknown without labels. It gives embeddings, and predicts nothing yet."
    if others := list(_alternatives(summary)):
        yield "Against", "; ".join(others) + "."
    if recalls := sorted(summary.heads[0]["by_class"].items(), key=lambda each: each[1]) if summary.heads else []:
        yield "Weakest classes", listed(f"{name} ({recall:.0%} found)" for name, recall in recalls[:MAX_WEAK]) + "."
    sites = [(site["scores"][site["uses"]], site) for site in summary.sites if site.get("uses")]
    if sites := [(score, site) for score, site in sites if score is not None]:
        metric = sites[0][1]["metric"]
        score, site = (max if metric == "mae" else min)(sites, key=lambda each: each[0])
        yield "Weakest site", f"{site['name']}: {figure(score, metric)}, with its {site['uses']} model."


def _alternatives(summary: Summary) -> Iterator[str]:
    for baseline in summary.baselines if summary.heads else ():
        yield f"{baseline['name']} {figure(baseline['value'], summary.heads[0]['metric'])}"
    gains = {} if summary.heads else {"untrained encoder": summary.verification["gain"]}
    if champion := summary.champion:
        gains[f"{'previous ' * champion['won']}champion"] = champion["gain"]
    for name, gain in ((name, gain) for name, gain in gains.items() if gain):
        ours, theirs = (figure(gain[side], gain["metric"]) for side in ("ours", "theirs"))
        yield f"{name} {theirs} to this model's {ours}, by {gain['metric']}"


def next_steps(
    summary: Summary, config: Config, *, is_fit: bool = False, all_labelled: bool = False
) -> Iterator[Advice]:
    run, source = summary.run_id[:8], config.data.source
    here = isinstance(source, str) and not config.federation.named and Path(source).exists()
    data = str(source) if here and not all_labelled else "FOLDER"
    fixes = (each["fix"] for each in summary.faults if each["severity"] != "info" and each["fix"]["set"])
    if summary.status == "failed":
        yield Advice("Once the cause is mended, go on from the last round.", f"jepaflow run --resume {run}")
    elif fix := next(fixes, None):
        yield Advice(fix["text"], fix_command(run, fix["set"]) or "")
    elif summary.status == "aborted":
        yield Advice("See the cause, and then resume.", f"jepaflow diagnose {run} && jepaflow run --resume {run}")
    elif summary.status == "rejected" and not is_fit:
        yield _after_rejection(summary, config)
    if not (uri := summary.model_uri):
        return
    recalls = summary.heads[0]["by_class"].values() if summary.heads else [0]
    if min(recalls, default=1) < WEAK_RECALL:
        where = ", at a site that has data" * bool(config.federation.named)
        command = ["jepaflow", "suggest", uri, data, "--count", str(LABELS_TO_ADD), "--out", "more-labels.csv"]
        yield Advice(f"Label the samples that help most{where}, and then fit a new head.", shlex.join(command))
    if summary.status == "registered":
        yield Advice("It is not the champion. To serve it all the same:", shlex.join(["jepaflow", "promote", uri]))
    elif summary.heads:
        yield Advice(
            "Predict for new data.", shlex.join(["jepaflow", "predict", uri, "FOLDER", "--out", "predictions.csv"])
        )


def _after_rejection(summary: Summary, config: Config) -> Advice:
    failed = {check["name"] for check in summary.verification["checks"] if check["result"] == "fail"}
    key, train = "epochs" if config.train.epochs else "steps", config.train
    text, changes = "Train for longer.", {f"train.{key}": LONGER * getattr(train, key)}
    if "encoder_moved" in failed and train.lr < (usual := TrainConfig().lr):
        text, changes = "Train for longer, at the usual learning rate.", changes | {"train.lr": usual}
    elif not failed and config.data.holdout < 0.5:
        text = "Add data, or hold more of it out, so that a gain can show."
        changes = {"data.holdout": min(0.5, 2 * config.data.holdout)}
    return Advice(text, fix_command(summary.run_id[:8], changes) or "")
