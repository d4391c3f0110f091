"""Work on many files at once, where one bad file must not hide the others."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from jepaflow.configs.support.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")
MAX_THREADS = 16  # decoders release the GIL only part of the time, so more threads only add memory


class Unreadable(Exception):
    """Why one file could not be read."""


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, in order, with only a few items under way at a time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, MAX_THREADS)
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def attempt(read: Callable[[], Result]) -> Result | Unreadable:
    """Decoders raise nearly anything on a damaged file. An InputError is about the set-up, and passes."""
    try:
        return read()
    except InputError:
        raise
    except Exception as error:
        return Unreadable(str(error).strip().rstrip(".") or type(error).__name__)
