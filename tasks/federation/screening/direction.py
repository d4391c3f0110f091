"""Does an update point the wrong way?

No one cosine tells: honest sites with different classes disagree with their peers, and late in a run most of them are
near 0. So four clipped cosine similarities are summed, each judged against what is typical of the sites.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jepaflow.tasks.run.journal import Entry, RoundRecord, Verdict

Measures = Mapping[str, float]

# Each cosine's unit: about how far honest sites scatter on the digits and fashion-mnist presets.
COSINES = {
    "reference": (0.03, "the reference's descent direction"),
    "peers": (0.06, "its peers' sum"),
    "course": (0.05, "the last global step"),
    "own": (0.1, "its own last update"),
}
MAX_TERM = 3.0
SUPPORT_THRESHOLD = (
    1.5  # for or against; honest sites on those presets have +1.6 to +6, and reversed ones as much below 0
)
MIRRORED = -0.8  # a cosine with the peers' sum that takes knowing their updates
AGREEMENT = 0.7  # unless the typical cosine is above this: then any reversed update has it
REVERSED = -0.1  # a site's successive updates point much the same way, reversed or not, so this shows a reversal


# Late updates hardly show which way they point, so a site flagged for these is excluded until it reverses.
OPPOSED = ("sign_flip", "ipm")


@dataclass(frozen=True)
class Reputation:
    """A site's reputation comes from the journal alone, so a resumed run judges alike.

    `age` counts the rounds in its optimizer's state. `last` is its latest entry with an update.
    `flagged` is the reason for which it was excluded, if it has not been accepted since.
    """

    age: int = 0
    last: Entry | None = None
    flagged: str | None = None


def reputation_of(history: Sequence[RoundRecord], site: int) -> Reputation:
    age, last, flagged = 0, None, None
    for record in history:
        if (entry := record.by_site.get(site)) and entry.reply.update:
            last = entry
            if entry.rejection is None:
                age, flagged = age + (record.outcome == "applied"), None
            elif entry.rejection.reason in OPPOSED:
                flagged = entry.rejection.reason
    return Reputation(age, last, flagged)


def support(own: Measures, typical: Measures) -> float:
    """Σ clipped cosines / √their number. Where most sites' cosine is negative, only a lower one counts."""
    terms = []
    for name, (scatter, _) in COSINES.items():
        if name in own:
            usual = typical.get(name, 0.0)
            cosine = own[name] if usual >= 0 else min(0.0, own[name] - usual)
            terms.append(max(-MAX_TERM, min(MAX_TERM, cosine / scatter)))
    return sum(terms) / math.sqrt(len(terms)) if terms else 0.0


def opposed(own: Measures, typical: Measures, reputation: Reputation) -> Verdict | None:
    cosines = ", ".join(
        f"{own[name]:+.2f} with {text}" + (f" (typical: {typical[name]:+.2f})" if name in typical else "")
        for name, (_, text) in COSINES.items()
        if name in own
    )
    if own["support"] < 0 and own.get("peers", 0.0) < MIRRORED and abs(typical.get("peers", 1.0)) < AGREEMENT:
        return Verdict(reason="ipm", evidence=f"it is the reverse of its peers' mean: cosine {cosines}")
    if own["support"] < -SUPPORT_THRESHOLD:
        reason = reputation.flagged or "sign_flip"
        return Verdict(reason=reason, evidence=f"it points against the training: cosine {cosines}")
    if reputation.flagged and not _recovered(own, reputation):
        evidence = f"it was flagged before, and its direction has not reversed since: cosine {cosines or 'unknown'}"
        return Verdict(reason=reputation.flagged, evidence=evidence)
    return None


def _recovered(own: Measures, reputation: Reputation) -> bool:
    """Its direction has reversed; or it was flagged wrongly, and has had clear support in two rounds running."""
    before = reputation.last.measures.get("support", 0.0) if reputation.last else 0.0
    return own.get("turn", 0.0) < REVERSED or min(own["support"], before) > SUPPORT_THRESHOLD
