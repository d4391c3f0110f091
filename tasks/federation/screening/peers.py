"""Judging updates against each other, from their measures alone. What is typical is a median, so a minority cannot
set it."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence

from jepaflow.tasks.federation.screening.direction import COSINES, Measures, Reputation, opposed, support
from jepaflow.tasks.federation.screening.measures import summed_learning_rate
from jepaflow.tasks.run.description import Run
from jepaflow.tasks.run.journal import RoundRecord, Verdict

# Honest sites with full batches are within 1.4 times each other's size; the rest is room for unlike data.
MAX_SIZE, MIN_SIZE = 4.0, 0.1
NOISY_SIZE = 2.0
FIRST_PACE = 0.3  # a first round moves a weight by 0.2 to 0.8 of its summed learning rates; this breaks ties
MIN_STRUCTURE = 0.15  # of the typical; noise of 1.3 times a delta's size leaves that much
MIN_TYPICAL_STRUCTURE = 1.0  # below this, the typical update is itself too like noise to compare with
# The log spread may fall this much more than is typical: a floor, a part that follows the learning rate, a share of
# the typical change, and a multiple of the sites' scatter. Honest sites have come 0.05 below it late in a run;
# collapse goes 0.2 to 2.5 below, and less only in the last rounds, where a site just flagged gets less tolerance.
SHRINK_FLOOR, SHRINK_AT_PEAK, SHRINK_SHARE, SHRINK_SCATTERS = 0.06, 0.2, 0.25, 6.0
TOLERANCE_ONCE_FLAGGED = 0.25
CLEAR = 2.0  # times a limit; short of that, a verdict is borderline
FULL_SITE = 64  # samples; with fewer, regularisers that work on a batch are honestly too weak to hold the spread
MIN_BATCH_SHARE = 0.5  # of the typical batch; for that reason a far smaller one can honestly point the other way
MAX_LEAN = 0.4  # training moves about as many weights up as down: honest sites lean by less than 0.1
MAX_MISMATCH = 1.0  # nats above the typical rise; honest sites differ by up to 0.6, in the first round
MAX_DRIFT, DRIFT_FACTOR = 1.5, 3.0  # buffers must drift past both: so far, and so many times the typical


def compare_with_peers(
    run: Run, history: Sequence[RoundRecord], measures: Mapping[int, Measures], reputations: Mapping[int, Reputation]
) -> dict[int, tuple[dict[str, float], Verdict | None]]:
    """For each site, its measures with their `support`, and the first verdict against it.

    A site that is alone is its own median, so that nothing but an earlier flag can stand against it.
    """
    trusted = [own for site, own in measures.items() if not reputations[site].flagged] or list(measures.values())
    paces = _past_paces(history)
    typical = _typical(trusted, paces[-1] if paces else FIRST_PACE)
    peak = run.config.train.lr * run.local_steps
    shrink = _allowed_shrink(trusted, typical, summed_learning_rate(run, len(history)) / peak if peak else 0.0)
    typical_work = statistics.median(map(run.samples_a_round, measures))
    judged = {}
    for site, found in measures.items():
        own, reputation = {**found, "support": support(found, typical)}, reputations[site]
        # Adam's steps shorten as its state ages, so a site that has sat rounds out is also held to the pace of then.
        expected = [typical["pace"], *paces[reputation.age : reputation.age + 1]]
        full = run.data.sites[site].train.count >= FULL_SITE
        comparable = run.samples_a_round(site) >= MIN_BATCH_SHARE * typical_work
        judged[site] = (
            own,
            _idle(own, min(expected))
            or _noisy(own, typical, max(expected))
            or _oversized(own, typical, max(expected))
            or _leaning(own, typical)
            or _bad_buffers(own, typical)
            or (opposed(own, typical, reputation) if comparable else None)
            or (_collapsing(own, typical, shrink, reputation) if full else None)
            or (_harmful(own, typical) if full else None),
        )
    return judged


def _median(values: Iterable[float], leaning: float) -> float:
    """Between an even number's two middle values, the one nearest to `leaning`: two sites have no majority."""
    ordered = sorted(values)
    return min(max(leaning, ordered[(len(ordered) - 1) // 2]), ordered[len(ordered) // 2])


def _typical(sites: Sequence[Measures], last_pace: float) -> dict[str, float]:
    leanings = dict.fromkeys([*COSINES, "structure", "spread"], float("inf"))
    leanings |= {"pace": last_pace, "target_size": 0.0, "lean": 0.0, "drift": 0.0, "mismatch": 0.0}
    found = {name: [own[name] for own in sites if name in own] for name in leanings}
    typical = {name: _median(values, leanings[name]) for name, values in found.items() if values}
    # Of the two middle sites, the one whose pace is typical also sets the size of an EMA target's delta.
    typical["target_size"] = max(
        typical["target_size"], min(sites, key=lambda own: abs(own["pace"] - typical["pace"]))["target_size"]
    )
    return typical


def _past_paces(history: Sequence[RoundRecord]) -> list[float]:
    rounds = (
        [entry.measures["pace"] for entry in record.entries if entry.accepted and "pace" in entry.measures]
        for record in history
        if record.outcome == "applied"
    )
    return [statistics.median(paces) for paces in rounds if paces]


def _allowed_shrink(sites: Sequence[Measures], typical: Measures, lr_share: float) -> float:
    if "spread" not in typical:
        return 0.0
    scatter = statistics.median_low(abs(own["spread"] - typical["spread"]) for own in sites if "spread" in own)
    by_rate = SHRINK_FLOOR + SHRINK_AT_PEAK * lr_share + SHRINK_SHARE * abs(typical["spread"])
    return max(by_rate, SHRINK_SCATTERS * scatter)


def _idle(own: Measures, expected: float) -> Verdict | None:
    if own["pace"] >= MIN_SIZE * expected:
        return None
    return Verdict(reason="free_ride", evidence=f"it is {own['pace'] / expected:.1%} of the size of its peers'")


def _oversized(own: Measures, typical: Measures, expected: float) -> Verdict | None:
    sizes = {"it": (own["pace"], expected), "its target's delta": (own["target_size"], typical["target_size"])}
    for what, (size, usual) in sizes.items():
        if usual > 0 and size > MAX_SIZE * usual:
            return Verdict(reason="scale", evidence=f"{what} is {size / usual:.3g} times the size of its peers'")
    return None


def _noisy(own: Measures, typical: Measures, expected: float) -> Verdict | None:
    found, usual = own["structure"], typical["structure"]
    if usual < MIN_TYPICAL_STRUCTURE:
        return _diluted(own, typical, expected)
    if found >= MIN_STRUCTURE * usual:
        return None
    evidence = f"its matrices' rows are as unlike as random ones: structure {found:.2f}, and its peers' {usual:.2f}"
    return Verdict(reason="noise", evidence=evidence)


def _diluted(own: Measures, typical: Measures, expected: float) -> Verdict | None:
    """Muon's updates are orthogonalised, so they have no structure. Noise that makes one k times as long shrinks its
    cosines k times, and mere scaling leaves them."""
    names = [name for name in COSINES if name in own and name in typical]
    found, usual = (sum(measures[name] for name in names) for measures in (own, typical))
    size = own["pace"] / expected if expected else 0.0
    if size <= NOISY_SIZE or abs(found) * math.sqrt(size) >= usual:
        return None
    evidence = f"it is {size:.3g} times the size of its peers', and its cosines are {found / usual:.0%} of theirs"
    return Verdict(reason="noise", evidence=evidence)


def _leaning(own: Measures, typical: Measures) -> Verdict | None:
    """ALIE as published shifts every entry the same way. With a sign drawn for each entry, it would pass."""
    if abs(own["lean"]) <= abs(typical["lean"]) + MAX_LEAN:
        return None
    evidence = f"its entries' mean is {own['lean']:+.2f} of their size, and its peers' {typical['lean']:+.2f}"
    return Verdict(reason="alie", evidence=evidence)


def _bad_buffers(own: Measures, typical: Measures) -> Verdict | None:
    if own["drift"] <= max(MAX_DRIFT, DRIFT_FACTOR * typical["drift"]):
        return None
    evidence = f"its running statistics drifted by {own['drift']:.3g}, and its peers' by {typical['drift']:.3g}"
    return Verdict(reason="bad_buffers", evidence=evidence)


def _collapsing(own: Measures, typical: Measures, allowed: float, reputation: Reputation) -> Verdict | None:
    if "spread" not in own or "spread" not in typical:
        return None
    shrink, last = min(typical["spread"], 0.0) - own["spread"], reputation.last and reputation.last.rejection
    flagged = last and last.reason == "collapse" and not last.borderline
    if shrink <= allowed * (TOLERANCE_ONCE_FLAGGED if flagged else 1.0):
        return None
    evidence = (
        f"it changes the log spread of the reference samples' embeddings by {own['spread']:+.2f}, "
        f"and its peers' by {typical['spread']:+.2f}"
    )
    return Verdict(reason="collapse", evidence=evidence, borderline=not flagged and shrink < CLEAR * allowed)


def _harmful(own: Measures, typical: Measures) -> Verdict | None:
    usual = typical.get("mismatch", 0.0)
    if own.get("mismatch", 0.0) <= max(usual, 0.0) + MAX_MISMATCH:
        return None
    evidence = (
        f"it changes the mismatch on the reference by {own['mismatch']:+.2f} nats, and its peers' by {usual:+.2f}"
    )
    return Verdict(reason="harmful", evidence=evidence, borderline=own["mismatch"] < CLEAR * MAX_MISMATCH)
