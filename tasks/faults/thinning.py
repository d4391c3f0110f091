"""Keeping a history bounded: its start and its end in full, and an even cover of what lies between."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar


class Dated(Protocol):
    @property
    def step(self) -> int: ...


Item = TypeVar("Item", bound=Dated)


def thin(items: Sequence[Item], limit: int, merge: Callable[[Item, Item], Item] | None = None) -> tuple[Item, ...]:
    """At most `limit` items. Those that share a stretch of steps are merged, or else the first stands for them."""
    if len(items) <= limit:
        return tuple(items)
    # Ending well under the limit makes thinning rare, so that its cost for each step is constant.
    edge, stretches = limit // 6, limit // 2
    middle = items[edge:-edge]
    first = min(item.step for item in middle)
    span = max(item.step for item in middle) - first + 1
    kept: dict[int, Item] = {}
    for item in middle:
        stretch = (item.step - first) * stretches // span
        if stretch not in kept:
            kept[stretch] = item
        elif merge:
            kept[stretch] = merge(kept[stretch], item)
    return (*items[:edge], *kept.values(), *items[-edge:])
