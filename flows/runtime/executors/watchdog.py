"""Waiting for a job's reply, and deciding when it has hung."""

import errno
import os
import time
from collections.abc import Iterable
from typing import Any

from jepaflow.configs.support.retries import Outage
from jepaflow.tasks.run.executor import Reply, SiteFailure

# A job reports in at every batch. Without a deadline, it has hung when it is silent for many times the longest batch so
# far; the floor rides out a busy machine, and the long limit holds until there is something to compare with.
SILENCE_FACTOR = 20
SHORTEST_SILENCE = 20.0
FIRST_SILENCE = 600.0
# The sites share the coordinator's disk, so a full one fails the run, which can then resume as if unbroken.
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
POLL_SECONDS = 0.2

# What is heard of a job: nothing, `alive`, or at last its `reply`, its `error`, or the news that it `died`.
Message = dict[str, Any]


class Watchdog:
    """Remembers how long each kind of job has been silent."""

    def __init__(self) -> None:
        self._longest_silence: dict[str, float] = {}

    def reply(self, job: str, messages: Iterable[Message], reply: type[Reply], deadline: float | None) -> Reply:
        """`messages` has an empty one every POLL_SECONDS while the job is silent."""
        began, heard = time.monotonic(), None
        for message in messages:
            now = time.monotonic()
            known, silence = self._longest_silence.get(job), now - (heard or began)
            if message:
                # Neither the time until the first batch nor a wait for a server says how long a batch takes.
                if heard and "waited" not in message:
                    self._longest_silence[job] = max(known or 0.0, silence)
                heard, began = now, began + message.get("waited", 0)  # an outage does not use up the deadline
                if "alive" not in message:
                    break
            if deadline:
                if now - began > deadline:
                    raise SiteFailure("hang", f"it passed the deadline of {deadline:g} s, and was stopped")
            elif not message and silence > _patience(known):
                raise SiteFailure("hang", f"it gave no sign of life for {silence:.0f} s, and was stopped")
        if "died" in message:
            raise SiteFailure("crash", message["died"])
        if message.get("errno") in DISK_FULL:
            raise OSError(message["errno"], os.strerror(message["errno"]))
        if message.get("errno") == errno.EHOSTDOWN:
            raise Outage(message["error"])
        if "error" in message:
            raise SiteFailure("error", message["error"])
        return reply.model_validate_json(message["reply"])


def _patience(longest_silence: float | None) -> float:
    return FIRST_SILENCE if longest_silence is None else max(SHORTEST_SILENCE, SILENCE_FACTOR * longest_silence)
