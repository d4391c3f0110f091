"""The gate, as a Prefect task."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.evaluation.evaluate import Evaluation
from jepaflow.tasks.evaluation.probes import Probing
from jepaflow.tasks.evaluation.scores import Gain
from jepaflow.tasks.faults.finding import Finding
from jepaflow.tasks.run.executor import Executor
from jepaflow.tasks.verification.finetuning import Finetuning, judge_stage, open_stage
from jepaflow.tasks.verification.gate import Verification, run_gate, verify_heads


@task(name="verify", cache_policy=NO_CACHE)
def verify_model(
    folder: RunFolder,
    trained: Evaluation,
    untrained: Evaluation,
    gain: Gain | None,
    findings: list[Finding],
    executor: Executor,
) -> Verification:
    return run_gate(folder, trained, untrained, gain, findings, executor)


@task(name="verify-heads", cache_policy=NO_CACHE)
def verify_fit(probing: Probing) -> Verification:
    return verify_heads(probing)


@task(name="open-fine-tuning", cache_policy=NO_CACHE)
def open_finetuning(folder: RunFolder, executor: Executor) -> RunFolder | Finetuning:
    return open_stage(folder, executor)


@task(name="judge-fine-tuning", cache_policy=NO_CACHE)
def judge_finetuning(folder: RunFolder, executor: Executor) -> Finetuning:
    return judge_stage(folder, executor)
