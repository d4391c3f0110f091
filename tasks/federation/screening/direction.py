"""Does an update point the wrong way?

No one cosine tells: honest sites with different classes disagree with their peers, and late in a run most of them are
near 0. So four witnesses vote, none with more than a bounded say, and each only as far as it speaks for most sites.
"""

import math
from collections.abc import Mapping

from jepaflow.tasks.federation.screening.reputation import Reputation
from jepaflow.tasks.run.journal import Verdict

Measures = Mapping[str, float]

# Each cosine's unit: about how far honest sites scatter on the digits and fashion-mnist presets.
WITNESSES = {
    "reference": (0.03, "the reference's downhill direction"),
    "peers": (0.06, "its peers' sum"),
    "course": (0.05, "the last global step"),
    "own": (0.1, "its own last update"),
}
LOUDEST_VOTE = 3.0
CONVINCING = 1.5  # for or against; honest sites on those presets have +1.6 to +6, and reversed ones as much below 0
MIRRORED = -0.8  # a cosine with the peers' sum that takes knowing their updates
OF_ONE_MIND = 0.7  # unless the typical cosine is above this: then any reversed update has it
TURNED = -0.1  # a site's successive updates point much the same way, reversed or not, so this is a change of heart


def support(own: Measures, typical: Measures) -> float:
    """The votes' sum over the root of their number. Where most sites' cosine is negative, only a lower one counts."""
    votes = []
    for name, (scatter, _) in WITNESSES.items():
        if name in own:
            usual = typical.get(name, 0.0)
            cosine = own[name] if usual >= 0 else min(0.0, own[name] - usual)
            votes.append(max(-LOUDEST_VOTE, min(LOUDEST_VOTE, cosine / scatter)))
    return sum(votes) / math.sqrt(len(votes)) if votes else 0.0


def opposed(own: Measures, typical: Measures, reputation: Reputation) -> Verdict | None:
    cosines = ", ".join(
        f"{own[name]:+.2f} with {text}" + (f" (typical: {typical[name]:+.2f})" if name in typical else "")
        for name, (_, text) in WITNESSES.items()
        if name in own
    )
    if own["support"] < 0 and own.get("peers", 0.0) < MIRRORED and abs(typical.get("peers", 1.0)) < OF_ONE_MIND:
        return Verdict(reason="ipm", evidence=f"it is the reverse of its peers' mean: cosine {cosines}")
    if own["support"] < -CONVINCING:
        reason = reputation.probation or "sign_flip"
        return Verdict(reason=reason, evidence=f"it points against the training: cosine {cosines}")
    if reputation.probation and not _mended(own, reputation):
        evidence = f"it was caught before, and has not shown that it has mended: cosine {cosines or 'unknown'}"
        return Verdict(reason=reputation.probation, evidence=evidence)
    return None


def _mended(own: Measures, reputation: Reputation) -> bool:
    """It has turned round; or it was wrongly accused, and the witnesses have now spoken for it twice running."""
    before = reputation.last.measures.get("support", 0.0) if reputation.last else 0.0
    return own.get("turn", 0.0) < TURNED or min(own["support"], before) > CONVINCING
