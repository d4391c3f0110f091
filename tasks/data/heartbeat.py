"""Signs of life from work that has no batches to report."""

import contextlib
import threading
from collections.abc import Callable, Iterator

BEAT_SECONDS = 1.0


@contextlib.contextmanager
def beating(heartbeat: Callable[[], None]) -> Iterator[None]:
    over = threading.Event()

    def beat() -> None:
        while not over.wait(BEAT_SECONDS):
            heartbeat()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
