"""The supervised stage of the main flow: the same rounds once more, with labels."""

import sys
from dataclasses import replace

from jepaflow.flows.rounds import train_rounds
from jepaflow.flows.runtime.supervision import LiveRun
from jepaflow.tasks.federation.findings import SiteTraces
from jepaflow.tasks.federation.task import shard_weights
from jepaflow.tasks.run.description import load_run
from jepaflow.tasks.verification.finetuning import Finetuning
from jepaflow.tasks.verification.task import judge_finetuning, open_finetuning


def finetune(live: LiveRun) -> Finetuning:
    print("Fine-tuning on the labels…", file=sys.stderr)
    stage = open_finetuning(live.folder, live.executor)
    if isinstance(stage, Finetuning):
        return stage
    traces = SiteTraces(stage, [site.name for site in live.run.data.sites])
    train_rounds(replace(live, folder=stage, run=load_run(stage), traces=traces), shard_weights(stage))
    return judge_finetuning(live.folder, live.executor)
