"""Stopping a trial that has hung. Trials differ in speed by design, so each is held to its own pace."""

import contextlib
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

import torch

from jepaflow.configs.support.retries import heartbeats
from jepaflow.tasks.run.executor import SiteFailure

# A trial has hung after this many times its longest step so far. The minimum allows for a busy machine.
TIMEOUT_FACTOR, MIN_TIMEOUT = 20, 120.0


class _Hung(BaseException):
    """No `except Exception` in the user's code, or in ours, takes it for an error of the step."""


@contextlib.contextmanager
def step_timeout(heartbeat: Callable[[], None], seconds: float | None) -> Iterator[Callable[[], None]]:
    """Yields the function to call at each step. For the main thread, which a signal interrupts once a step is overdue.

    The heartbeats end then too, so that the executor kills a process that no signal can interrupt.
    """
    last, longest, main = time.monotonic(), 0.0, threading.get_ident()

    def stepped() -> None:
        nonlocal last, longest
        last, longest = time.monotonic(), max(longest, time.monotonic() - last)

    def tick() -> None:
        if torch.compiler.is_compiling():  # which can take minutes
            stepped()
        if time.monotonic() - last <= (seconds or max(MIN_TIMEOUT, TIMEOUT_FACTOR * longest)):
            heartbeat()
        else:
            signal.pthread_kill(main, signal.SIGUSR1)

    def interrupt(_number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        where = traceback.extract_stack(frame, limit=1)[0]
        raise _Hung(
            f"it took no step for {time.monotonic() - last:.0f} s, and was stopped at {Path(where.filename).name}, "
            f"line {where.lineno}. If a step is that slow, allow it more seconds with federation.deadline"
        )

    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with heartbeats(tick):
            yield stepped
    except _Hung as hung:
        raise SiteFailure("hang", str(hung)) from None
    finally:
        signal.signal(signal.SIGUSR1, before)
