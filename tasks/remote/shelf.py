"""The tensors that the coordinator has put out for its sites."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator, Mapping

from jepaflow.tasks.sharding.store import Store


class Shelf:
    """Each ref is uploaded once for all sites, and stays until it is out of use and another takes its place."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._users: Counter[str] = Counter()

    @contextlib.contextmanager
    def holding(self, tensors: Mapping[str, str]) -> Iterator[None]:
        """`tensors` gives, for each ref, the URL of a store that has it."""
        with self._lock:
            for ref in tensors.keys() - self._users.keys():
                for idle in [old for old, users in self._users.items() if not users and old not in tensors]:
                    del self._users[idle]
                    self._store.remove(idle)
                Store(tensors[ref]).copy(ref, self._store)
                self._users[ref] = 0
            self._users.update(tensors.keys())
        try:
            yield
        finally:
            with self._lock:
                self._users.subtract(tensors.keys())
