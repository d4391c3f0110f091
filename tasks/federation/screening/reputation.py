"""What the journal says of a site so far. Screening has no other memory, so a resumed run judges alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from jepaflow.tasks.run.journal import Entry, RoundRecord

# Late updates hardly show which way they point, so a site that was caught at these must prove that it has mended.
OPPOSED = ("sign_flip", "ipm")


@dataclass(frozen=True)
class Reputation:
    """`age` counts the rounds in its optimizer's state. `last` is its latest entry with an update.

    `probation` is the reason for which it was caught, if it has not been accepted since.
    """

    age: int = 0
    last: Entry | None = None
    probation: str | None = None


def reputation_of(history: Sequence[RoundRecord], site: int) -> Reputation:
    age, last, probation = 0, None, None
    for record in history:
        if (entry := record.by_site.get(site)) and entry.reply.update:
            last = entry
            if entry.rejection is None:
                age, probation = age + (record.outcome == "applied"), None
            elif entry.rejection.reason in OPPOSED:
                probation = entry.rejection.reason
    return Reputation(age, last, probation)
