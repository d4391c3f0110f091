"""A check of the gate, and the rule that turns a measured gain into one."""

import math
from typing import Literal

from jepaflow.configs.section import Value
from jepaflow.tasks.evaluation.scores import MIN_GROUPS, MIN_SAMPLES, Gain, measurable

Result = Literal["pass", "fail", "inconclusive", "skipped"]
# With enough samples any difference is significant. A gain must also remove this share of the baseline's error.
MIN_ERROR_REMOVED = 0.02


class Check(Value):
    name: str
    result: Result
    value: float | None
    threshold: float | None
    reason: str


def gain_check(gain: Gain, name: str = "gain_over_untrained", baseline: str = "untrained") -> Check:
    least = MIN_ERROR_REMOVED * (1 - gain.theirs if gain.higher_is_better else gain.theirs)
    low, high = gain.interval
    found = f"{gain.in_words()} {baseline} (gain {low:+.3f} to {high:+.3f}, 95%)."
    result: Result
    if not measurable(gain):
        result = "inconclusive"
        reason = (
            f"Too little held-out data to tell: {gain.samples} samples in {gain.groups} groups, where "
            f"{MIN_SAMPLES} in {MIN_GROUPS} are needed. Add data or labels, or raise data.holdout."
        )
    elif not gain.gain > least:
        result, reason = "fail", f"No real gain. {found}"
    elif low > 0:
        result, reason = "pass", found
    else:
        # The interval narrows with the root of the number of groups.
        needed = math.ceil(gain.groups * ((gain.gain - low) / gain.gain) ** 2) + 1
        result = "inconclusive"
        reason = (
            f"Too little held-out data to tell. {found} A gain of this size takes about {needed} groups to show, and "
            f"there are {gain.groups}. Add data or labels, raise data.holdout, or train for longer."
        )
    return Check(name=name, result=result, value=gain.gain, threshold=least, reason=reason)
