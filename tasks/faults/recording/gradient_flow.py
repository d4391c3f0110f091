"""What became of each gradient: used by a step, used twice, or thrown away."""

import functools
from collections.abc import Sequence

from torch import Tensor

SENTINELS = 2


class GradientFlow:
    """Looks at what `.grad` holds as each backward pass arrives, so it does not matter where `zero_grad` stands."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        # The smallest tensor of each part of the model: cheap to look at, and one of them is likely to be in use.
        length = max(1, -(-len(parameters) // SENTINELS))
        parts = (parameters[start : start + length] for start in range(0, len(parameters), length))
        self._sentinels = [min(part, key=Tensor.numel) for part in parts]
        self._hooks = [
            sentinel.register_hook(functools.partial(self._arriving, index))
            for index, sentinel in enumerate(self._sentinels)
        ]
        self._spent: set[int] = set()
        self._unused: set[int] = set()
        self._updates, self._stale, self._discarded = 0, False, False

    def _arriving(self, index: int, _gradient: Tensor) -> None:
        held = self._sentinels[index].grad
        if held is None or not (held._nnz() if held.is_sparse else held.any()):
            self._spent.discard(index)
            self._discarded |= index in self._unused
        self._unused.add(index)

    def stepped(self) -> None:
        self._updates += 1
        self._stale |= bool(self._spent & self._unused)
        self._spent |= self._unused
        self._unused.clear()

    def take(self) -> tuple[int, bool, bool]:
        """Since the last call: the optimizer's steps, whether one used a stale gradient, and whether one was lost."""
        taken = self._updates, self._stale, self._discarded
        self._updates, self._stale, self._discarded = 0, False, False
        return taken

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
