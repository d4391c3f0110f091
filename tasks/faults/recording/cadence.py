"""Which steps get a snapshot."""

import math

# Most runs that diverge do it in their first steps, and hide it afterwards behind the huge weights that it left.
FIRST_STEPS = frozenset({0, 1, 3, 7})
# A snapshot costs about a third of a small model's step.
PERIOD, LONG_RUN, LONG_RUN_PERIOD = 25, 2000, 100
# A surprise is a loss this many mean deviations, and half its own size, above its running mean; or a doubled rate.
DEVIATIONS = 6
MEMORY = 0.8
SURPRISES_IN_A_ROW, STEPS_FOR_A_SURPRISE = 3, 50


class Cadence:
    """By the step's number, so that short rounds are sampled like one long run; and right after a surprise."""

    def __init__(self) -> None:
        self._mean = self._lr = math.nan
        self._deviation = 0.0
        self._allowance = float(SURPRISES_IN_A_ROW)
        self._extra = -1

    def due(self, step: int) -> bool:
        return (
            step == self._extra or step in FIRST_STEPS or step % (PERIOD if step < LONG_RUN else LONG_RUN_PERIOD) == 0
        )

    def observe(self, step: int, loss: float, lr: float) -> None:
        rise = loss - self._mean
        surprised = rise > max(DEVIATIONS * self._deviation, abs(self._mean) / 2) or lr > 2 * self._lr
        self._allowance = min(SURPRISES_IN_A_ROW, self._allowance + 1 / STEPS_FOR_A_SURPRISE)
        if surprised and self._allowance >= 1:
            self._allowance -= 1
            self._extra = step + 1
        self._lr = lr
        if math.isfinite(rise):
            self._mean += (1 - MEMORY) * rise
            self._deviation += (1 - MEMORY) * (abs(rise) - self._deviation)
        elif math.isfinite(loss):
            self._mean = loss
