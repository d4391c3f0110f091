"""Waiting for a job's reply, and deciding when it has hung."""

import errno
import os
import time
from collections.abc import Iterable

from jepaflow.configs.support.process import Message
from jepaflow.configs.support.retries import Outage
from jepaflow.tasks.run.executor import Reply, SiteFailure

# A job sends a heartbeat at every batch. Without a deadline, it times out after many times its longest gap between
# heartbeats so far. The minimum allows for a busy machine, and FIRST_TIMEOUT holds until a gap has been measured.
TIMEOUT_FACTOR = 20
MIN_TIMEOUT = 20.0
FIRST_TIMEOUT = 600.0
# The sites share the coordinator's disk, so a full one fails the run, which can then resume with the same result.
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
POLL_SECONDS = 0.2


class Watchdog:
    """Remembers the longest gap between heartbeats for each kind of job."""

    def __init__(self) -> None:
        self._longest_gap: dict[str, float] = {}

    def reply(self, job: str, messages: Iterable[Message], reply: type[Reply], deadline: float | None) -> Reply:
        """`messages` are `alive`, or empty after POLL_SECONDS without one, and end with `reply`, `error` or `died`."""
        began, last_beat = time.monotonic(), None
        for message in messages:
            now = time.monotonic()
            known, gap = self._longest_gap.get(job), now - (last_beat or began)
            if message:
                # Neither the time until the first batch nor a wait for a server says how long a batch takes.
                if last_beat and "waited" not in message:
                    self._longest_gap[job] = max(known or 0.0, gap)
                last_beat, began = now, began + message.get("waited", 0)  # an outage does not use up the deadline
                if "alive" not in message:
                    break
            if deadline:
                if now - began > deadline:
                    raise SiteFailure("hang", f"it passed the deadline of {deadline:g} s, and was stopped")
            elif not message and gap > _timeout(known):
                raise SiteFailure("hang", f"it sent no heartbeat for {gap:.0f} s, and was stopped")
        if "died" in message:
            raise SiteFailure("crash", message["died"])
        if message.get("errno") in DISK_FULL:
            raise OSError(message["errno"], os.strerror(message["errno"]))
        if message.get("errno") == errno.EHOSTDOWN:
            raise Outage(message["error"])
        if "error" in message:
            raise SiteFailure("error", message["error"])
        return reply.model_validate_json(message["reply"])


def _timeout(longest_gap: float | None) -> float:
    return FIRST_TIMEOUT if longest_gap is None else max(MIN_TIMEOUT, TIMEOUT_FACTOR * longest_gap)
