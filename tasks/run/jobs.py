"""The jobs that a site does for its coordinator. Local, Ray and remote execution all follow from this table."""

import pkgutil
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jepaflow.configs.section import Value

Heartbeat = Callable[[], None]
Kind = Literal["prepare", "train", "measure", "compare", "deliver"]


class SiteJob(NamedTuple):
    """`function` takes a request and a heartbeat. `kind` is the form in which a remote site is asked and answers.

    Most jobs are a `measure`: from an EvaluationRequest to Sums. A secure site does only those that are `maskable`.
    """

    function: str
    kind: Kind
    maskable: bool = True


JOBS = {
    "prepare": SiteJob("jepaflow.tasks.data.at_site:prepare_site", "prepare"),
    "train": SiteJob("jepaflow.tasks.federation.site:train_site", "train"),
    "cache_features": SiteJob("jepaflow.tasks.evaluation.frozen_features:features_at_site", "measure"),
    "evaluate": SiteJob("jepaflow.tasks.evaluation.site:evaluate_site", "measure"),
    "compare": SiteJob("jepaflow.tasks.evaluation.site:compare_at_site", "compare"),
    "count_labels": SiteJob("jepaflow.tasks.evaluation.head_jobs:count_labels", "measure"),
    "sum_for_heads": SiteJob("jepaflow.tasks.evaluation.head_jobs:sum_for_heads", "measure"),
    "score_heads": SiteJob("jepaflow.tasks.evaluation.head_jobs:score_heads", "measure"),
    "novelty": SiteJob("jepaflow.tasks.evaluation.novelty:novelty_at_site", "measure"),
    "sum_unlabelled": SiteJob("jepaflow.tasks.evaluation.self_training:sum_unlabelled", "measure"),
    "sum_centred": SiteJob("jepaflow.tasks.delivery.personal:sum_centred", "measure"),
    "deliver": SiteJob("jepaflow.tasks.delivery.site:deliver_at_site", "deliver"),
    "probe": SiteJob("jepaflow.tasks.evaluation.head_jobs:probe_site", "measure", False),
    "score": SiteJob("jepaflow.tasks.evaluation.head_jobs:score_site", "measure", False),
}
# The coordinator's own job, for a local worker.
DRAW_FIGURES = "jepaflow.tasks.report.figures:draw_figures"


def job_function(job: str) -> Callable[[Any, Heartbeat], Value]:
    """Experiments name theirs as `module:function`. A remote site takes only the table's names."""
    return pkgutil.resolve_name(JOBS[job].function if job in JOBS else job)


def jobs_of_kind(kind: Kind) -> tuple[str, ...]:
    return tuple(name for name, job in JOBS.items() if job.kind == kind)
