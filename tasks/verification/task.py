"""The gate, as a Prefect task."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.evaluation.evaluate import Evaluation
from jepaflow.tasks.evaluation.probes import Probing
from jepaflow.tasks.evaluation.scores import Gain
from jepaflow.tasks.faults.finding import Finding
from jepaflow.tasks.run.executor import Executor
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
