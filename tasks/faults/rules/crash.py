"""An exception ended the step."""

import re
from collections.abc import Iterator

from jepaflow.tasks.faults.finding import Finding, Fix, Rule
from jepaflow.tasks.faults.history import History

_IN_PLACE = Fix(
    text="Write it out of place (x = x + y, inplace=False); torch.autograd.set_detect_anomaly(True) finds it."
)
_DETACHED = Fix(text="Keep the loss attached to the model: look for .detach(), .item(), .numpy() and no_grad.")
_OUT_OF_MEMORY = Fix(
    text="Lower train.batch_size or data.image_size, or train fewer sites at once (federation.workers)."
)
# Autograd's own words for each bug.
KNOWN = {
    "modified by an inplace operation": ("inplace_operation", _IN_PLACE),
    "in-place operation": ("inplace_operation", _IN_PLACE),
    "modified inplace": ("inplace_operation", _IN_PLACE),
    "does not require grad and does not have a grad_fn": ("detached_graph", _DETACHED),
}


def crash(history: History) -> Iterator[Finding]:
    if (crashed := history.trace.crash) is None:
        return
    about_nan = history.fatal or re.search(r"\b(nan|inf|finite)\b", crashed.message, re.IGNORECASE)
    unknown = "non_finite" if about_nan else None, Fix(text="The exception is all that is known; start from it.")
    if "out of memory" in crashed.message:
        unknown = "out_of_memory", _OUT_OF_MEMORY
    kind, fix = next((known for words, known in KNOWN.items() if words in crashed.message), unknown)
    yield Finding(
        cause="crash" if fix is unknown[1] else "code_bug",
        kind=kind,
        severity="critical",
        step=crashed.step,
        evidence=f"The step raised {crashed.message.split(' Hint: ')[0].rstrip('.')}.",
        fix=fix,
    )


RULE = Rule(crash)
